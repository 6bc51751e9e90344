"""Operating system services: atomic files, threads and the console."""
