"""MM-gFun: views that each predict class posteriors, stacked under one meta-classifier."""
