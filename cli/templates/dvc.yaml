# Five stages for each model in params.yaml. $DVC_STAGE ends with the model's name, which in this
# way never becomes part of a command.
vars:
  - unshard: env PATH="$PATH:.venv/bin" unshard # also where .venv is not activated

stages:
  identify:
    foreach: ${models}
    do:
      cmd: ${unshard} step identify --model "$DVC_STAGE"
      always_changed: true # only unshard knows which other files a checkpoint needs
      deps:
        - ${item.source}
      params:
        - models
      outs:
        - .unshard/identity/${key}/model.json:
            cache: false
        - .unshard/identity/${key}/proof.json:
            cache: false
        - .unshard/identity/${key}/text.json:
            cache: false

  build:
    foreach: ${models}
    do:
      cmd: ${unshard} step build --model "$DVC_STAGE"
      deps:
        - .unshard/identity/${key}/model.json
      outs:
        - .unshard/work/${key}

  parity:
    foreach: ${models}
    do:
      cmd: ${unshard} step parity --model "$DVC_STAGE"
      deps:
        - .unshard/identity/${key}/proof.json
        - .unshard/work/${key}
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

  evaluate:
    foreach: ${models}
    do:
      cmd: ${unshard} step evaluate --model "$DVC_STAGE"
      deps:
        - .unshard/identity/${key}/text.json
        - .unshard/work/${key}
        - reports/${key}/parity.json
      outs:
        - reports/${key}/evaluation.json
      metrics:
        - reports/${key}/loss.json:
            cache: false

  register:
    foreach: ${models}
    do:
      cmd: ${unshard} step register --model "$DVC_STAGE"
      always_changed: true # DVC cannot see the registry
      deps:
        - .unshard/work/${key}
        - reports/${key}/parity.json
        - reports/${key}/evaluation.json
      outs:
        - models/${key}:
            persist: true # or DVC would delete it, with any files of yours
