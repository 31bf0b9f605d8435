# Name -> source, and any option of `unshard convert`. For example:
#   my-t5:
#     source: checkpoints/t5-run
#     tokenizer: vocab/sentencepiece.model
#     dtype: bfloat16
#     set:
#       mlp_activations: [gelu, linear]
models:
  numbers:
    source: examples/gpt-mistral-trained-numbers/model.nemo

parity:
  tolerance: 1.0e-4 # relative, for one block
  device: auto

registry:
  experiment: unshard
  alias: champion # follows the proven version with the highest training step

# For `unshard serve`.
watch:
  runs: # as under `models`, which are watched if this is empty
  steps: all # or latest, or N for every step whose number is a multiple of N
  interval: 300 # seconds; or give `cron: "0 * * * *"`
