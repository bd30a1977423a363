"""The data pipeline of all jobs, from users' files and data sets to tokens."""
