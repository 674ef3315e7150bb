# Two agents must each tell the other where to go: corral train examples/team.yaml
algorithm: maddpg
env: simple_reference_v3
share_parameters: true
stop:
  steps: 100_000
