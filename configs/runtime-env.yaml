# Ray's runtime environment, not a recipe. From the repository's root:
#   ray job submit --runtime-env configs/runtime-env.yaml -- COMMAND
# Put no secret here: Ray keeps this with the job, and shows it to everyone who can list jobs.
working_dir: .
# Ray also leaves out what .gitignore names.
excludes: [/.git/, /docs/, /tests/]
env_vars:
  # Seconds from SIGTERM to SIGKILL under `ray job stop`. Ray's own 3 are too few to write a model.
  RAY_JOB_STOP_WAIT_TIME_S: "300"
