speculative_config:
  decoding_type: Eagle3
  max_draft_len: 3
  speculative_model: /tmp/example/export
  eagle3_layers_to_capture:
  - -1
  - 1
  - 3
