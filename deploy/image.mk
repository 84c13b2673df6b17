# The image's Makefile. All is installed there already.
.PHONY: check-cuda

check-cuda:
	python tests/cuda/check.py -p no:cacheprovider $(ARGS)
