"""What connects a run to the outside: experiment trackers, the Hub, model cards and merged exports."""
