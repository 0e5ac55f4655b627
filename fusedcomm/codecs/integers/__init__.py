"""The int8 and int4 codecs: small integers, with a scale for each group of them."""
