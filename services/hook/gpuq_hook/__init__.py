"""What gpuq loads into a job's own Python, to find how the job resumes and to check that it has.

It needs only the standard library of Python 3.8. A worker copies it to a folder that jobs can read,
with startup.py beside it as sitecustomize.py.
"""
