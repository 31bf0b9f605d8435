"""The end of `make demo`: loads the registered model, and has it spell a number."""

import os

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")

import mlflow

model = mlflow.pyfunc.load_model("models:/numbers@champion")
prompt = "2027 ="
print(prompt, *model.predict([prompt]))
