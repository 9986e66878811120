"""What earlier releases showed in their docs and wrote to disk, in a folder for each.

To add one, build it, and run `PYTHONPATH=ITS_TREE/python python tests/releases/record.py ITS_TREE`.
"""
