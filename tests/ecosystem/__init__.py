"""Other projects' stock code, with real weights. It takes too long for `make test`, and is run by `make ecosystem`."""

NO_TORCHVISION = "it needs a torchvision that was built for this torch"
