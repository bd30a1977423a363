"""TRL's trainers and configs, as thin fronts on the jobs. Users import them from `rloom`."""
