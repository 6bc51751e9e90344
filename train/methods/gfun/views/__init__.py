"""MM-gFun's base classifiers. A view is one file here and one entry in `registry.VIEWS`."""
