"""Token mixers other than multi-head attention. They are parts of the kind `attention`."""
