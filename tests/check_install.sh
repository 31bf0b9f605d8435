#!/usr/bin/env bash
# Installs a wheel, then the last commit, into new environments outside the checkout, and uses each.
set -euo pipefail
python=${1:-python3}
root=$(cd "$(dirname "$0")/.." && pwd)
uv=$root/.venv/bin/uv
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PREFECT_HOME=$scratch/prefect
unset MLFLOW_TRACKING_URI PREFECT_API_URL VIRTUAL_ENV
predict="import mlflow; print(mlflow.pyfunc.load_model('models:/numbers@champion').predict(['2027 =']))"

git clone --quiet "$root" "$scratch/clone"
"$uv" build --quiet --wheel "$scratch/clone" --out-dir "$scratch/dist"
rm -rf "$scratch/clone"

for package in "$scratch"/dist/*.whl "git+file://$root"; do
    echo "== $package, on $("$python" --version)"
    rm -rf "$scratch/venv" "$scratch/project"
    "$python" -m venv "$scratch/venv"
    "$scratch/venv/bin/pip" install --quiet --no-compile --constraint "$root/requirements.lock" torch
    "$uv" pip install --quiet --python "$scratch/venv/bin/python" "$package"
    "$scratch/venv/bin/python" -W ignore -m compileall -qq -j 0 "$scratch/venv/lib"
    mkdir "$scratch/project"
    (
        cd "$scratch/project"
        PATH=$scratch/venv/bin:$PATH
        cp "$root/examples/gpt-mistral-trained-numbers/model.nemo" .
        unshard run model.nemo --name numbers
        MLFLOW_TRACKING_URI=sqlite:///mlflow.db MLFLOW_DISABLE_TELEMETRY=true python -c "$predict" |
            grep "two thousand twenty seven"
        unshard init model.nemo --name staged
        dvc repro | grep "models:/staged/1"
        python -c "from unshard import verify; assert verify('model.nemo', 'models/staged').passed"
    )
done
