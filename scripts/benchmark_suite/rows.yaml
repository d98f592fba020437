# What scripts/suite.py runs. `Row` in rows.py explains the fields.

datasets:  # each has an option of its name. --datasets looks for these usual names
  pusht: [pusht_cchi_v7_replay.zarr]
  kitchen: [kitchen.zarr, kitchen/complete-v2]
  aloha_transfer_human: [aloha_sim_transfer_cube_human, transfer_cube_human.zarr]
  aloha_transfer_scripted: [aloha_sim_transfer_cube_scripted, transfer_cube_scripted.zarr]
  aloha_insertion_scripted: [aloha_sim_insertion_scripted, insertion_scripted.zarr]
  square: [square/ph/low_dim_v15.hdf5, square/ph/low_dim_v141.hdf5, square/low_dim.hdf5]

sets:
  quick:
    rows: [pusht_state, kitchen, kitchen_displaced, metaworld_rgb, aloha_human, square, so101_state, so101]
    seeds: [0]
    tasks: [stick-pull-v3]
  scene_changes:
    rows: [so101, so101_light, so101_camera, so101_clutter, so101_table, so101_moved]

rows:
  aloha_human:
    <<: &aloha {family: aloha, train: "task=aloha data.obs_keys=[joints,objects]", episodes: 100}
    title: ALOHA transfer, human, state
    dataset: aloha_transfer_human
    seeds: 2
    baseline: aloha_human_replay
  aloha_human_image:
    <<: *aloha
    title: ALOHA transfer, human, camera
    dataset: aloha_transfer_human
    train: task=aloha_image
    seeds: 2
    baseline: aloha_human_replay
    published: ACT 50% to 83%
  aloha_human_replay:
    <<: *aloha
    title: ALOHA transfer, human, nearest demonstration
    dataset: aloha_transfer_human
    replay: {nearest: objects}
  aloha_scripted:
    <<: *aloha
    title: ALOHA transfer, scripted, state
    dataset: aloha_transfer_scripted
    seeds: 2
    baseline: aloha_scripted_replay
  aloha_scripted_replay:
    <<: *aloha
    title: ALOHA transfer, scripted, nearest demonstration
    dataset: aloha_transfer_scripted
    replay: {nearest: objects}
  aloha_insertion:
    <<: *aloha
    title: ALOHA insertion, scripted, state
    dataset: aloha_insertion_scripted
    seeds: 2
    baseline: aloha_insertion_replay
  aloha_insertion_image:
    <<: *aloha
    title: ALOHA insertion, scripted, camera
    dataset: aloha_insertion_scripted
    train: task=aloha_image
    seeds: 2
    baseline: aloha_insertion_replay
    published: ACT 32% to 50%
  aloha_insertion_replay:
    <<: *aloha
    title: ALOHA insertion, scripted, nearest demonstration
    dataset: aloha_insertion_scripted
    replay: {nearest: objects}

  square:
    <<: &square {family: square, dataset: square, train: task=robomimic}
    title: Square, human, state
    seeds: 2
    baseline: square_replay
    published: Diffusion Policy 93% to 100%
  square_image:
    <<: *square
    title: Square, human, two cameras
    train: task=robomimic_image
    development_episodes: 25
    baseline: square_replay
    published: Diffusion Policy 92% to 98%
  square_replay:
    <<: *square
    title: Square, human, nearest demonstration
    replay: {nearest: obs/object, weights: [1, 1, 1, 0.1, 0.1, 0.1, 0.1]}  # about how far the nut's handle is off

  so101_state:
    <<: &so101 {family: so101, seeds: 2, episodes: 100, baseline: so101_replay}
    title: SO-101 tray, scripted, state
    train: task=so101_state
  so101:
    <<: *so101
    title: SO-101 tray, scripted, two cameras
    train: task=so101
  so101_light:
    <<: &changed_scene {policy: so101, development_episodes: 25, baseline: so101_replay}
    title: SO-101 tray, scripted, other light
    evaluate: env.light=true
  so101_camera:
    <<: *changed_scene
    title: SO-101 tray, scripted, knocked camera
    evaluate: env.knocked_camera=true
  so101_clutter:
    <<: *changed_scene
    title: SO-101 tray, scripted, clutter
    evaluate: env.clutter=true
  so101_table:
    <<: *changed_scene
    title: SO-101 tray, scripted, another table
    evaluate: env.grey_table=true
  so101_moved:
    <<: *changed_scene
    title: SO-101 tray, scripted, cube moved in mid-reach
    evaluate: env.moved_cube=true
    baseline: so101_moved_replay
  so101_latency:
    title: SO-101 tray, scripted, 0.2 s of latency
    policy: so101
    evaluate: eval.latency=6
    baseline: so101_replay
  so101_stack:
    <<: *so101
    title: SO-101 stacking, scripted, two cameras
    train: task=so101 env.task=stack
    baseline: so101_stack_replay
  so101_text:
    <<: *so101
    title: SO-101 cube by sentence, scripted, two cameras
    train: task=so101_text
    baseline: so101_text_replay
  so101_text_wrong:
    title: SO-101 cube by sentence, scripted, wrong sentence
    policy: so101_text
    evaluate: env.wrong_sentence=true
    development_episodes: 25
  so101_text_reworded:
    title: SO-101 cube by sentence, scripted, unseen wording
    policy: so101_text
    evaluate: env.reworded=true
  so101_10:
    <<: &few {family: so101, episodes: 100}
    title: SO-101 tray, scripted, state, 10 demonstrations
    train: task=so101_state data.demos=10
  so101_20:
    <<: *few
    title: SO-101 tray, scripted, state, 20 demonstrations
    train: task=so101_state data.demos=20
  so101_appended:
    <<: *few
    title: SO-101 tray, scripted, state, 10 demonstrations and 10 appended, fine-tuned
    train: task=so101_state data.demos=20
    init_from: so101_10
  so101_replay:
    <<: &so101_replay
      family: so101
      train: task=so101_state
      replay: {nearest: observation.environment_state, weights: [1, 1]}  # where the cube lies, or its yaw would decide
      episodes: 100
    title: SO-101 tray, scripted, nearest demonstration
  so101_moved_replay:
    <<: *so101_replay
    title: SO-101 tray, scripted, cube moved in mid-reach, nearest demonstration
    evaluate: env.moved_cube=true
  so101_stack_replay:
    <<: *so101_replay
    title: SO-101 stacking, scripted, nearest demonstration
    train: task=so101_state env.task=stack
    replay: {nearest: observation.environment_state, weights: [1, 1, 0, 0, 0, 1, 1]}
  so101_text_replay:
    <<: *so101_replay
    title: SO-101 cube by sentence, scripted, nearest demonstration
    train: task=so101_state env.task=colours data.demos=150
    replay: {nearest: observation.environment_state, weights: [1, 1, 0, 0, 0, 1, 1, 0, 0, 0, 1, 1]}

  pusht_state:
    <<: &pusht {family: pusht, dataset: pusht, episodes: 500, development_episodes: 200}
    title: Push-T, state
    train: task=pusht_state
    seeds: 3
    published: DOT 84.5%
  pusht_image:
    <<: *pusht
    title: Push-T, pixels and pusher
    train: task=pusht_image
    seeds: 2
    published: DOT 74.2%

  kitchen:
    title: Kitchen, usual start
    family: kitchen
    dataset: kitchen
    train: task=kitchen
    seeds: 2
    baseline: replay
  kitchen_displaced:
    title: Kitchen, arm displaced
    policy: kitchen
    evaluate: env.displacement=0.1
    baseline: replay_displaced
  replay:
    <<: &blind_replay {family: kitchen, dataset: kitchen, train: task=kitchen, replay: {first: 19}}  # D4RL's own
    title: Kitchen, usual start, blind replay
  replay_displaced:
    <<: *blind_replay
    title: Kitchen, arm displaced, blind replay
    evaluate: env.displacement=0.1

  metaworld_rgb:
    <<: &very_hard
      family: metaworld
      tasks: [shelf-place-v3, disassemble-v3, stick-pull-v3, stick-push-v3, pick-place-wall-v3]
      evaluate: env.stop_on_success=true  # which changes no score
    title: Meta-World, camera
    train: task=metaworld_rgb
    published: Diffusion Policy 26.6% on the five tasks
  metaworld_pretrained:
    <<: *very_hard
    title: Meta-World, camera, pretrained backbone
    train: task=metaworld_rgb encoder=resnet18_pretrained
  metaworld_depth:
    <<: *very_hard
    title: Meta-World, depth
    train: task=metaworld_depth
  metaworld_cloud:
    <<: *very_hard
    title: Meta-World, point cloud
    train: task=metaworld_cloud
    published: DP3 49.0% on the five tasks
  text: {title: "Meta-World, three tasks by sentence", family: metaworld, train: task=metaworld_text}
  text_wrong: {title: "Meta-World, three tasks, wrong sentence", policy: text, evaluate: env.wrong_sentence=true}
  text_none:
    title: Meta-World, three tasks, no sentence
    family: metaworld
    train: task=metaworld_text data.obs_keys=[state]

  # Meta-World with one policy for many tasks.
  mt10:
    <<: &many {family: metaworld, episodes: 100, development_episodes: 100}
    title: Meta-World MT10, camera and sentence
    train: task=metaworld_mt10
  mt50:
    <<: *many
    title: Meta-World MT50, camera and sentence, mean of the tasks
    train: task=metaworld_mt50
    episodes: 500
    development_episodes: 250
    published: "Mean of four groups: Diffusion Policy 10.5%, SmolVLA 57.3% and 68.2%, Evo-1 80.6%"
  ml45:
    <<: *many
    title: Meta-World, 45 tasks, camera and sentence
    train: task=metaworld_mt50 env.tasks=ml45 train.steps=60000 train.frozen_share=0.6
    episodes: 450
  new_task_from_scratch:
    <<: &new_task
      family: metaworld
      tasks: [bin-picking-v3, box-close-v3, door-lock-v3, door-unlock-v3, hand-insert-v3]
      task_setting: env.tasks
      train: task=metaworld_mt50 data.demos=10
    title: Meta-World, 10 demonstrations, from scratch
  new_task:
    <<: *new_task
    title: Meta-World, 10 demonstrations, fine-tuned from 45 other tasks
    init_from: ml45

  # Push-T with task knowledge, and with other parts
  best_state:
    <<: *pusht
    title: Push-T, state, recipe=best
    train: task=pusht_state recipe=best
    seeds: 3
  keypoints:
    <<: *pusht
    title: Push-T, keypoints, recipe=best
    train: task=pusht_keypoints recipe=best
  keypoints_90:
    <<: *pusht
    title: Push-T, keypoints, 90 demonstrations, recipe=best
    train: task=pusht_keypoints recipe=best data.max_train_episodes=90
  few_demos_90:
    <<: *pusht
    title: Push-T, keypoints, 90 demonstrations, recipe=few_demos
    train: task=pusht_keypoints recipe=few_demos data.max_train_episodes=90
  best_image:
    <<: *pusht
    title: Push-T, pixels, recipe=best
    train: task=pusht_image recipe=best
    seeds: 2
  small_cnn:
    <<: *pusht
    title: Push-T, pixels and pusher, encoder=small_cnn
    train: task=pusht_image encoder=small_cnn
  image_auxiliary:
    <<: *pusht
    title: Push-T, pixels and pusher, keypoints as labels
    train: task=pusht_image auxiliary.keys=[keypoint]

  latency_plain:
    title: Push-T, state, recipe=best, 0.3 s of latency, plain
    policy: best_state
    evaluate: eval.latency=3 eval.join=plain
  latency_blend:
    title: Push-T, state, recipe=best, 0.3 s of latency, blend
    policy: best_state
    evaluate: eval.latency=3 eval.join=blend
  latency_rtc:
    title: Push-T, state, recipe=best, 0.3 s of latency, rtc
    policy: best_state
    evaluate: eval.latency=3 eval.join=rtc

  improve_state:
    title: Push-T, state, improved with rewards
    policy: pusht_state
    improve: improve.episodes=1000
    seeds: 3
  improve_image:
    title: Push-T, pixels and pusher, improved with rewards
    policy: pusht_image
    improve: improve.episodes=2000
    seeds: 1
