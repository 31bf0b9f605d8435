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

# The loss on this text says which step to ship.
evaluate:
  text: examples/numbers-run/valid.jsonl
  max_tokens: # by default, all

registry:
  experiment: unshard
  alias: champion # the proven version with the lowest loss or, without a text, the latest step
  keep: # how many versions of a model; by default, all

# For `unshard serve`.
watch:
  runs: # as under `models`, which are watched if this is empty
    numbers-run:
      source: examples/numbers-run/checkpoints
  steps: all # or latest, or N for every step whose number is a multiple of N
  settle: 0 # this run has ended
  interval: 300 # seconds; or give `cron: "0 * * * *"`
