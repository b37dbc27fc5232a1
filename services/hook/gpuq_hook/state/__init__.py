"""Takes fingerprints of a job's training state when it saves, and compares them when it resumes."""
