"""Random inputs: whole programs, compared with the CPU, and bytes for each parser."""
