# What release 0.1.0 offers. Add to this file at each release; never take from it.
#
# Commands:  ARGUMENT  --flag  --option=  --option=its|choices    "..." may be repeated, "!" is required
# Python:    name(required, optional=, *, keyword=)    A record's fields are its parameters.

commands:
  bench: NAME! --images=! --url= --metrics-url= --concurrency= --seconds= --plot= --json
  build: SOURCE! --name= --repo=
    --family=yolov5|yolov6|yolov7|yolov8|yolo-e2e|yolox|detr|rtdetr|paddle|maskrcnn --size= --labels=
    --tensors --native --layout=ensemble|fused --device=auto|cpu|gpu --target=server|jetson --max-batch=
    --instances=... --queue-delay-us= --max-queue= --max-image-bytes= --max-image-pixels=
    --decode-budget-bytes= --max-batch-seconds= --resize=fit|stretch --rounding=half_even|half_up|down
    --interpolation=bilinear|bicubic|antialiased --placement=centre|top_left --pad= --channel-order=rgb|bgr
    --mean= --std= --mask-rule=torchvision|mmdetection|zoo --precision=fp32|fp16|int8|fp8 --calibration=
    --calibration-method=minmax|entropy|percentile --check-images= --annotations= --max-loss= --keep-fp32=...
    --keep-fp16=... --workspace-mib= --usual-batch= --shape=... --timing-cache --sparse-weights --plugin=...
    --dla-core= --lanes=
  demo: IMAGES... --output/-o= --device=auto|cpu|gpu
  detect: NAME! INPUTS...! --score= --iou= --max-detections= --json --output/-o= --font= --annotations=
    --shared-memory --url= --timeout= --tls-ca= --tls-cert= --tls-key=
  doctor: --repo= --host= --http-port= --grpc-port= --metrics-port=
  engine: NAME --repo=
  eval: NAME! --images=! --annotations=! --iou= --json --url= --timeout= --tls-ca= --tls-cert= --tls-key=
  inspect: SOURCE! --family=yolov5|yolov6|yolov7|yolov8|yolo-e2e|yolox|detr|rtdetr|paddle|maskrcnn --size=
    --labels=
  install-backend: BACKEND_DIR
  precisions: SOURCE! --images=! --annotations= --precision=fp32|fp16|int8|fp8... --max-batch=
    --family=yolov5|yolov6|yolov7|yolov8|yolo-e2e|yolox|detr|rtdetr|paddle|maskrcnn --size= --labels=
    --calibration= --calibration-method=minmax|entropy|percentile --max-loss= --json
  probe: NAMES... --repo= --url= --timeout=
  serve: --repo= --host= --http-port= --grpc-port= --metrics-port= --print-command --tls-cert= --tls-key=
    --tls-client-ca= --allow-shared-memory --hang-timeout= --drain-timeout= --triton-arg=... --verbose
  tune: NAME! --images=! --repo= --max-p99-ms= --budget-seconds= --seconds= --plot= --dry-run
  versions: NAME! --repo= --use= --remove=...

python:
  boxwright.manifest:
    - read_manifest(folder)
    - Manifest(*, format=, model, precision=, serving=, builder=, provenance)
    - Manifest.detector
    - Manifest.steps
    - Detector(*, recipe, network, outputs, labels, nms=, masks=)
    - Detector.pixels
    - Tensors(*, network, inputs, outputs, metadata=)
    - Recipe(*, height, width, resize=, rounding=, interpolation=, placement=, pad=, channel_order=, mean=,
      std=)
    - Graph(*, file, batched=)
    - Plan(*, file, batched=)
    - Select(*, candidates, output, count, score_threshold=, iou_threshold=)
    - Select.thresholds(request)
    - RoiAlign(*, features, strides, boxes, output, size, sampling_ratio=, canonical_side=, canonical_stride=)
    - TensorSpec(name, dtype, shape)
    - Serving(*, layout=, device=, target=, max_batch=, instances=, queue_delay_us=, max_queue=, limits=,
      lanes=)
    - Limits(*, max_image_bytes=, max_image_pixels=, decode_budget_bytes=, max_batch_seconds=)
    - BuilderOptions(*, workspace_mib=, usual_batch=, shapes=, timing_cache=, sparse_weights=,
      plugin_libraries=, dla_core=)
    - ShapeRange(smallest, usual, largest)
    - Provenance(*, source, sha256, family, boxwright_version)
  boxwright.pictures:
    - Picture(content, pixel_count, is_plain_jpeg=, orientation=, jpeg_layout=)
    - admit(content, limits)
  boxwright.pipeline.detection:
    - open_pipeline(folder, device=)
    - Pipeline
    - Pipeline.detect_batch(pictures, thresholds, want_masks)
    - Pipeline.detect(pictures, thresholds=, masks=)
    - Found(boxes, scores, class_ids, image_size, masks=)
  boxwright.refusal:
    - RefusalError(cause, message)
    - RefusalError.cause
  boxwright_client:
    - AsyncClient(url=, *, timeout_s=, retries=, tls=, shared_memory=)
    - AsyncClient.__aenter__
    - AsyncClient.__aexit__
    - AsyncClient.close()
    - AsyncClient.model_info(model)
    - AsyncClient.detect(model, picture, *, score_threshold=, iou_threshold=, max_detections=, masks=,
      channel_order=)
    - AsyncClient.detect_many(model, pictures, *, score_threshold=, iou_threshold=, max_detections=, masks=,
      channel_order=, max_in_flight=, return_errors=)
    - BoxwrightError
    - Client(url=, *, timeout_s=, retries=, tls=, shared_memory=)
    - Client.__enter__
    - Client.__exit__
    - Client.close()
    - Client.model_info(model)
    - Client.detect(model, picture, *, score_threshold=, iou_threshold=, max_detections=, masks=,
      channel_order=)
    - Client.detect_many(model, pictures, *, score_threshold=, iou_threshold=, max_detections=, masks=,
      channel_order=, max_in_flight=, return_errors=)
    - Detections(boxes, scores, class_ids, labels, image_size, masks=, model_version=)
    - Detections.__len__
    - Detections.__getitem__
    - Detections.filter(*, labels=, min_score=)
    - Detections.to_dicts()
    - Detections.to_coco(image_id, category_ids=)
    - Detections.to_supervision()
    - InvalidInputError
    - Masks(counts, image_size)
    - Masks.__len__
    - Masks.__getitem__
    - Masks.__iter__
    - Masks.__array__
    - Masks.counts
    - Masks.image_size
    - Masks.crop(index)
    - Masks.polygons(index)
    - Masks.to_coco(index)
    - ModelInfo(labels, max_batch, has_masks)
    - ModelNotFoundError
    - RequestTimeoutError
    - ServerError
    - ServerUnavailableError
    - Tls(ca=, certificate=, key=)
    - draw(picture, found, *, font=, channel_order=)
  boxwright_client.contract:
    - Thresholds(score_threshold=, iou_threshold=, max_detections=)
  boxwright_tools.cli:
    - main()
  boxwright_tools.building.families:
    - FAMILIES
    - Identified(export, family, evidence, recipe, recipe_origin, labels)
    - identify(model, options, folder=)
    - recipe_for(family, size, options)
    - wrap(found, labels_option, provenance)
    - wrap_graph(found)
  boxwright_tools.building.families.export:
    - Export
    - Export.outputs
    - Export.shapes
  boxwright_tools.building.families.family:
    - IMAGENET
    - Family(name, match, head, recipe, recipe_changes=, size=, caution=)
    - Match(evidence, certain=)
  boxwright_tools.building.families.head:
    - Head(candidates, class_count, nms=, coefficients=, prototypes=)
    - HeadBuilder
    - HeadBuilder.export
    - HeadBuilder.exact
    - HeadBuilder.pick
    - HeadBuilder.part(tensor, axis, start, stop)
    - HeadBuilder.best_class(scores, axis, count)
    - HeadBuilder.best_logit(logits, axis, count)
    - HeadBuilder.corners(boxes, axis)
    - HeadBuilder.corners_around(centres, sides, axis)
    - HeadBuilder.from_fractions(boxes)
    - HeadBuilder.candidates(corners, scores, classes, axis=)
    - HeadBuilder.separate(corners, scores, class_axis, logits=)
    - HeadBuilder.before_nms()
    - HeadBuilder.ranked_class_count()
  boxwright_tools.building.maskrcnn:
    - prepare_checkpoint(path, options)
    - prepare_onnx(model, options, provenance)
    - recognises(model)
    - with_mask_rule(prepared, rule)
  boxwright_tools.measuring.install:
    - main()
  boxwright_tools.building.sources.paddle:
    - convert_folder(folder)
    - is_inference_folder(path)
  boxwright_tools.building.precision:
    - PrecisionOptions(*, precision=, calibration=, method=, check_images=, annotations=, max_loss=,
      keep_fp32=, keep_fp16=)
    - PrecisionOptions.images
    - PrecisionOptions.quantises
    - PrecisionOptions.given_flags()
    - PrecisionOptions.check()
    - apply_options(prepared, options, builder)
    - reduce_precision(prepared, options)
  boxwright_tools.repository.prepared_model:
    - Prepared(manifest, graphs=, plans=)
    - Prepared.save(folder)
  boxwright_tools.repository:
    - check_name(name)
    - current_folder(repo, name)
    - current_version(repo, name)
    - default_lanes(serving, model)
    - default_serving(layout, device, target, max_batch, model, allow_hub=)
    - list_models(repo)
    - open_model(repo, name)
    - publish(repo, name, prepared)
  boxwright_tools.server:
    - Server(settings, say=)
    - Server.grpc_url
    - Server.http_url
    - Server.metrics_url
    - Server.pid
    - Server.ready
    - Server.stop()
    - Server.run()
    - running_server(repo, *, tls=, allow_shared_memory=, triton_args=, drain=, say=)
  boxwright_tools.server.settings:
    - Settings(repo, host=, http_port=, grpc_port=, metrics_port=, tls=, allow_shared_memory=, verbose=,
      hang_timeout_s=, drain_timeout_s=, must_load_all=, triton_args=)
    - Settings.http_host
    - Settings.endpoints
    - Settings.is_exposed
    - Settings.url(endpoint)
    - Tls(certificate, key, client_ca=)
  boxwright_tools.building.sources:
    - SourceOptions(family=, size=, labels=, recipe=, tensors=, mask_rule=)
    - SourceOptions.override(recipe)
    - prepare(source, options)
  boxwright_tools.building.tensors:
    - describe_engine(path)
    - is_engine(path)
    - prepare_engine_detector(path, options)
    - prepare_tensors(path, options)
    - publish_native(path, repo, name, max_batch=)
    - with_shape_ranges(prepared)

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

parameters: {score_threshold: 0.25, iou_threshold: 0.7, max_detections: 100}

metrics:
  - boxwright_batch_size_bucket
  - boxwright_batch_size_count
  - boxwright_batch_size_sum
  - boxwright_decoder_fallbacks_total
  - boxwright_detections_total
  - boxwright_images_total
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
