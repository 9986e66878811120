"""The backend of `torch.compile`. Importing the package itself loads none of it."""
