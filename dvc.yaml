# Three stages for each model in params.yaml. `unshard step` learns the model from the stage's
# name; the options after it are there so that DVC reruns a model when they change.
vars:
  - unshard: env PATH="$PATH:.venv/bin" unshard # also where .venv is not activated

stages:
  build:
    foreach: ${models}
    do:
      cmd: ${unshard} step build -- ${item}
      deps:
        - ${item.source}
      outs:
        - .unshard/work/${key}

  parity:
    foreach: ${models}
    do:
      cmd: ${unshard} step parity -- ${item}
      deps:
        - ${item.source}
        - .unshard/work/${key}
      params:
        - parity
      outs:
        - reports/${key}/parity.json
      metrics:
        - reports/${key}/metrics.json:
            cache: false
      plots:
        - reports/${key}/blocks.csv:
            cache: false
            x: index
            y: error

  register:
    foreach: ${models}
    do:
      cmd: ${unshard} step register
      always_changed: true # DVC cannot see the registry
      deps:
        - .unshard/work/${key}
        - reports/${key}/parity.json
      outs:
        - models/${key}
