"""How a job, an attempt and a worker change state. These steps do not choose workers."""
