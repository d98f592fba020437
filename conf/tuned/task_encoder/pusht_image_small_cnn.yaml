# @package _global_
image:
  history: 1  # this encoder takes frames one by one, so a second would double its cost
