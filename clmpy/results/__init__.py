"""The public functions and results: short methods that delegate.

Whatever a fit and its summary do not need is imported on use, which keeps ``import clmpy`` quick.
"""
