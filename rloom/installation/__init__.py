"""What is installed beside rloom: extras that are missing, and packages that get in its way."""
