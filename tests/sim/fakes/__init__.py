"""What stands in for the world around gpuq. seams.py lists every place where one is put in."""
