"""Users' own data: the buckets, web servers and hub repositories that inputs and exports name.

An input by URL is *pinned* at the submit: what the URL leads to is listed, with marks that tell a
change. That listing is stored as the input's manifest, so it is cached, warmed, counted for placement
and collected like any input. The users' keys stay here, and a node gets only signed URLs.

Everything in this package blocks.
"""
