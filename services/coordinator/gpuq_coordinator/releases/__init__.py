"""What a bare machine downloads to run this release: an install script, and two archives.

The *base* has a Python and gpuq's dependencies. The *code* is a small virtual environment on top of
it, with gpuq's own packages. Each unpacks to one folder, whose name changes with its content. So a
node that has the base downloads only the code.
"""
