ranks: 2
steps: 200
model:
  _target_: __main__.FourierNetwork
  frequencies: [1, 2, 4]
  width: ${times:8,${ranks}}
optimizer:
  _target_: torch.optim.Adam
  lr: 0.02
