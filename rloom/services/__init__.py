"""What rloom calls over HTTP: rewards, and a language model as a judge."""
