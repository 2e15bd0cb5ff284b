data:
  window: 6
  block: 29 # 5 x 5 blocks cover the scene
