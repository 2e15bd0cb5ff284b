data:
  window: 6
