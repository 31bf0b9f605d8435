# The deployments of `unshard serve`, for a work pool. In this folder:
#   prefect work-pool create unshard --type process
#   prefect deploy --all
#   prefect worker start --pool unshard
deployments:
  - name: pool
    entrypoint: unshard.flows.watch.watch_runs
    work_pool:
      name: unshard
    schedules:
      - interval: 300
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW

  - name: pool
    entrypoint: unshard.flows.conversion.convert_and_register
    work_pool:
      name: unshard
    triggers:
      - type: event
        expect: [unshard.checkpoint.saved]
        parameters:
          source: "{{ event.resource.id }}"
          name: "{{ event.payload.get('name', '') }}"
          training_run: "{{ event.payload.get('training_run', '') }}"
