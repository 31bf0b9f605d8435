"""The end of `make demo`: loads the run's best step and its last, and has each spell a number."""

import os

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import mlflow

NAME, PROMPT = "numbers-run", "2027 ="

print()
for alias in ("newest", "champion"):
    step = mlflow.MlflowClient().get_model_version_by_alias(NAME, alias).tags["training_step"]
    model = mlflow.pyfunc.load_model(f"models:/{NAME}@{alias}")
    (answer,) = model.predict([PROMPT], params={"max_new_tokens": 12})
    print(f"{alias + ',':<9} step {step}: {PROMPT} {answer}")
