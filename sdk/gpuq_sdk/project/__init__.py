"""The files that a user's project brings: its workdir, its requirements, env files and job files."""
