"""`report.html`: a run's folder is read, a module for its kind of job lays out a page, and that is rendered."""
