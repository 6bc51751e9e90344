"""Media cells: images, audio, video and signals.

Parsing a cell yields a hashable `Media` reference (`references`) without reading any file. The
`*_decoding` modules decode a reference later, during preprocessing.
"""
