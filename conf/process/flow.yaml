name: flow
