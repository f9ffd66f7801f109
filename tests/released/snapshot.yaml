# What the manual's pages for users show. Add to this file at each release.
# Taking from it breaks users' programs, and needs an upgrade step in the changelog.
#
# Commands:  ARGUMENT  --flag  --option=  --option=its|choices    "..." may be repeated, "!" is required
# Python:    name(required, optional=, *, keyword=)

commands:
  bench: NAME! --images=! --url= --metrics-url= --concurrency= --seconds= --plot= --json
  build: SOURCE! --name= --repo=
    --family=yolov5|yolov6|yolov7|yolov8|yolo-e2e|yolox|yolo-nas|rtmdet|detr|rtdetr|rfdetr|paddle|yunet|maskrcnn|classifier|text|embedding
    --size= --labels= --multi-label/--one-label --keypoints= --oriented --skip-checks --tensors --native
    --layout=ensemble|fused --device=auto|cpu|gpu --target=server|jetson --max-batch= --instances=... --lanes=
    --max-queue= --max-image-bytes= --max-image-pixels= --max-streams= --decode-budget-bytes=
    --max-batch-seconds= --resize=fit|stretch|cover --short-side= --margin= --rounding=half_even|half_up|down
    --interpolation=bilinear|bicubic|antialiased|antialiased_bicubic
    --placement=centre|centre_half_even|top_left --pad= --channel-order=rgb|bgr --mean= --std=
    --mask-rule=torchvision|mmdetection|zoo --then=... --then-for=... --then-labels= --then-limit=
    --alphabet= --blank= --ctc/--slots
    --precision=fp32|fp16|int8|fp8 --calibration= --calibration-method=minmax|entropy|percentile
    --check-images= --annotations= --max-loss= --keep-fp32=... --keep-fp16=... --workspace-mib= --usual-batch=
    --shape=... --sparse-weights --plugin=... --dla-core= --engine-iou= --engine-score=
    --prompt-template= --max-prompts=
  counts: --state= --by=hour|day --since= --until= --camera=... --csv --json
  demo: PICTURES... --web
  detect: NAME! INPUTS... --score= --max-detections= --classes= --tile= --json --output/-o= --font= --track
    --line=... --zone=... --sources= --summary= --events= --max-fps= --processes= --url= --timeout=
    --save=... --resume --blur=...
  doctor: --repo= --camera= --ca= --insecure
  engine: NAME --repo=
  eval: NAME! --data= --split= --images= --annotations= --score= --max-detections= --max-per-class= --classes=
    --tile= --json --plots= --font= --url= --timeout=
  inspect: SOURCE!
    --family=yolov5|yolov6|yolov7|yolov8|yolo-e2e|yolox|yolo-nas|rtmdet|detr|rtdetr|rfdetr|paddle|yunet|maskrcnn|classifier|text|embedding
  install-backend: ""
  list: --repo= --url=
  precisions: SOURCE! --images=! --annotations= --calibration=
  probe: --repo= --url=
  remove: NAME! --repo=
  serve: --repo= --host= --print-command --tls-cert= --tls-key= --tls-client-ca= --allow-shared-memory
    --max-http-bytes=
  tune: NAME! --images=! --repo= --max-p99-ms= --budget-seconds= --dry-run
  versions: NAME! --repo= --use= --remove=...
  watch: FILE --state= --host= --port= --allow-origin=... --allow-host=... --url=
  web: MODEL --host= --port= --allow-origin=... --allow-host=... --max-body-bytes= --font= --workers=
    --url= --timeout= --tls-ca= --tls-cert= --tls-key=

extras: [backend, cuda, cuda12, export, gpu, heic, jetson, rtx, server, watch, web]

# Environment variables, under the folder that reads them.
variables:
  backends: [BOXWRIGHT_CACHE_DIR]
  clients: [BOXWRIGHT_URL]
  tools: [BOXWRIGHT_URL, BOXWRIGHT_API_KEY, BOXWRIGHT_STATE, BOXWRIGHT_PADDLE2ONNX, CC]
  docker: [BOXWRIGHT_REPO, BOXWRIGHT_HOST, RENDER_GID]

python:
  boxwright_client:
    - AsyncClient(url=, *, timeout_s=, retries=, tls=, shared_memory=)
    - AsyncClient.__aenter__
    - AsyncClient.__aexit__
    - AsyncClient.describe(model)
    - AsyncClient.detect(model, picture)
    - AsyncClient.detect_many(model, pictures)
    - AsyncClient.models()
    - BoxwrightError
    - Client(url=, *, timeout_s=, retries=, tls=, shared_memory=)
    - Client.__enter__
    - Client.__exit__
    - Client.describe(model)
    - Client.detect(model, picture)
    - Client.detect_many(model, pictures)
    - Client.detect_video(model, sources)
    - Client.models()
    - Camera(url, *, lines=, zones=, ignore=, size=, model=, max_fps=, ca=, insecure=)
    - CameraEvent.to_dict()
    - Detections
    - InvalidInputError
    - ModelNotFoundError
    - RequestTimeoutError
    - ServerError
    - ServerUnavailableError
    - Tls(ca=, certificate=, key=)
    - Tracker(frame_rate=)
    - Tracker.update(detections, time=)
    - draw(picture, found, *, font=, channel_order=)
  boxwright_client.counting:
    - Line(coordinates)
    - TrackCounter(lines=)
    - TrackCounter.update(tracked, time)
    - TrackCounter.summary()
    - Zone(coordinates, *, classes=, linger_seconds=, crowd=)
  boxwright_client.drawing:
    - Canvas(pixels, *, font=, channel_order=)
    - Canvas.detections(found, colours=)
    - Canvas.label(text, at)
    - Canvas.line(points, colour)
    - Canvas.panel(lines)
    - TrackColours()
    - TrackColours.of(found)
  boxwright_client.oriented:
    - corners(boxes)
  boxwright_tools:
    - open_model(source, *, timeout_s=)
  boxwright_tools.measuring.install:
    - main()

# A signature with `**options` says nothing of these, so the tests make calls with these values.
keywords:
  every call:
    {score_threshold: 0.3, iou_threshold: 0.6, max_detections: 5, classes: [red], tile_size: 128, masks: true}
  detect: {channel_order: rgb}
  detect_many: {channel_order: rgb, max_in_flight: 2, return_errors: true}
  detect_video: {track: true, pixels: true, on_problem: null, on_event: null}

# What calls return. Users never name most of these classes.
results:
  description: [task, labels]
  detections:
    - boxes
    - scores
    - class_ids
    - labels
    - masks
    - keypoints
    - oriented_boxes
    - second_class_ids
    - second_scores
    - second_labels
    - parents
    - stages
    - image_size
    - model_version
    - __len__
    - __getitem__
    - filter(*, labels=)
    - to_dicts()
    - to_coco(image_id)
    - to_supervision()
  masks: [counts, __len__, __getitem__, crop(index), polygons(index)]
  video: [statistics, "add(name, source)", remove(name), summary(), close()]
  frame: [source, index, time, detections, pixels]
  event: [kind, track_id]

detector:
  inputs:
    - image BYTES [-1, 1]
    - image_base64 BYTES [-1, 1]
    - frame UINT8 [-1, -1, -1, 3]
  outputs:
    - num_dets INT32 [-1, 1]
    - det_boxes FP32 [-1, -1, 4]
    - det_scores FP32 [-1, -1]
    - det_classes INT32 [-1, -1]
    - image_size INT32 [-1, 2]
    - det_masks BYTES [-1, -1]
    - det_keypoints FP32 [-1, -1, 2, 3] # of a model with two points
    - det_oriented FP32 [-1, -1, 5]
    - det_second_classes INT32 [-1, -1]
    - det_second_scores FP32 [-1, -1]
  config parameters: [labels, second_labels, stages, input_size, task, video_model]
  request parameters:
    {score_threshold: 0.25, iou_threshold: 0.7, max_detections: 100, classes: "red,blue=0.6", tile_size: 128}

# It also takes a detector's request parameters.
video model:
  inputs:
    - packets BYTES [-1, -1]
    - packet_times INT64 [-1, -1]
    - key_frames BOOL [-1, -1]
  outputs:
    - frame_times INT64 [-1, -1]
    - frame_fates UINT8 [-1, -1]
    - runs BYTES [-1, 1]
    - num_dets INT32 [-1, -1, 1]
    - det_boxes FP32 [-1, -1, -1, 4]
    - det_scores FP32 [-1, -1, -1]
    - det_classes INT32 [-1, -1, -1]
  request parameters:
    {codec: h264, matrix: 6, full_range: false, low_latency: true, max_fps: 1000, rotation: 0, newest: 32}

metrics:
  - boxwright_batch_size_bucket
  - boxwright_batch_size_count
  - boxwright_batch_size_sum
  - boxwright_decoder_failures_total
  - boxwright_decoder_fallbacks_total
  - boxwright_detections_total
  - boxwright_images_total
  - boxwright_non_finite_images_total
  - boxwright_refusals_total{cause=empty}
  - boxwright_refusals_total{cause=format}
  - boxwright_refusals_total{cause=truncated}
  - boxwright_refusals_total{cause=corrupt}
  - boxwright_refusals_total{cause=too_large}
  - boxwright_refusals_total{cause=tensor}
  - boxwright_refusals_total{cause=parameter}
  - boxwright_stage_seconds_total{stage=decode}
  - boxwright_stage_seconds_total{stage=letterbox}
  - boxwright_stage_seconds_total{stage=network}
  - boxwright_stage_seconds_total{stage=select}
  - boxwright_stage_seconds_total{stage=masks}
  - boxwright_stage_seconds_total{stage=second_stage}
  - boxwright_video_decoder_fallbacks_total
  - boxwright_video_frames_damaged_total
  - boxwright_video_frames_dropped_total
  - boxwright_video_frames_thinned_total
  - boxwright_video_frames_total
  - boxwright_video_streams
  - boxwright_video_streams_expired_total
