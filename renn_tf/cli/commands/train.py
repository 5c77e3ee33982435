"""`renn train`: fine-tune a pretrained network or a split model, or train one of the zoo's architectures."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option
from typer.models import OptionInfo

from renn_tf._utils.source_detection import PRETRAINED_SOURCE_TYPES, is_split_source
from renn_tf.cli.options import data as data_options
from renn_tf.cli.options import method as method_options
from renn_tf.cli.options import planning as planning_options
from renn_tf.cli.options import source as source_options
from renn_tf.cli.startup import load_keras, suppress_native_stderr
from renn_tf.errors import RennError
from renn_tf.ood_detector import check_true_positive_rate

_ARCHITECTURE_OPTIONS = ("width", "cut")


def _make_architecture_option(metavar: str, help: str) -> OptionInfo:
    return Option(metavar=metavar, help=help, rich_help_panel="Untrained architecture")


def _make_recipe_option(metavar: str | None, help: str) -> OptionInfo:
    return Option(metavar=metavar, help=help, rich_help_panel="Recipe (default: the architecture's)")


def _make_post_training_option(*names: str, help: str, metavar: str | None = None) -> OptionInfo:
    return Option(*names, metavar=metavar, help=help, rich_help_panel="After the last epoch")


def _make_run_option(name: str, help: str) -> OptionInfo:
    return Option(name, help=help, rich_help_panel="Run")


def command(
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE",
            help=f"An architecture or a preset from `renn models`, {PRETRAINED_SOURCE_TYPES}.",
        ),
    ],
    data: data_options.Source,
    out: Annotated[Path, Option(file_okay=False, metavar="DIR", help="The run directory, for model.keras.")],
    method: method_options.Method = None,
    image_size: source_options.ImageSize = None,
    device_size: planning_options.DeviceSize = None,
    epochs: Annotated[
        int | None, Option(metavar="N", help="Passes over the training images. Default: the recipe's.")
    ] = None,
    file_column: data_options.FileColumn = None,
    label_column: data_options.LabelColumn = None,
    exclude_class: data_options.ExcludeClass = None,
    include_class: data_options.IncludeClass = None,
    groups: data_options.Groups = None,
    split_seed: data_options.SplitSeed = None,
    data_dir: data_options.DataDir = None,
    manual_dir: data_options.ManualDir = None,
    encoder_until: source_options.EncoderUntil = None,
    processor_until: source_options.ProcessorUntil = None,
    pixel_range: source_options.PixelRange = None,
    weights: source_options.Weights = None,
    unfreeze: Annotated[
        bool, Option("--unfreeze", help="Train the first layers too.", rich_help_panel=source_options.PANEL)
    ] = False,
    width: Annotated[
        float | None, _make_architecture_option("FACTOR", "Scales the number of channels.")
    ] = None,
    cut: Annotated[
        str | None, _make_architecture_option("paper|thin", "'thin' minimizes the device's MACs.")
    ] = None,
    bits: method_options.Bits = None,
    code_size: method_options.CodeSize = None,
    d: method_options.D = None,
    channels: method_options.Channels = None,
    counterparts: method_options.Counterparts = None,
    critic_weight: method_options.CriticWeight = None,
    gamma: method_options.Gamma = None,
    option: method_options.ExtraOptions = None,
    batch_size: Annotated[int | None, _make_recipe_option("N", "Images per step, over all devices.")] = None,
    learning_rate: Annotated[float | None, _make_recipe_option("RATE", "The peak learning rate.")] = None,
    optimizer: Annotated[
        str | None, _make_recipe_option("adamw|muon|adam|sgd", "'adam' has no weight decay.")
    ] = None,
    schedule: Annotated[str | None, _make_recipe_option("cosine|constant", "'cosine' has a warm-up.")] = None,
    weight_decay: Annotated[float | None, _make_recipe_option("NUMBER", "Decoupled weight decay.")] = None,
    label_smoothing: Annotated[float | None, _make_recipe_option("FRACTION", "In [0, 1).")] = None,
    shift: Annotated[
        float | None, _make_recipe_option("FRACTION", "The maximum random shift of an image.")
    ] = None,
    flip: Annotated[
        bool | None, _make_recipe_option(None, "Flip images at random. Unsuitable for text.")
    ] = None,
    teacher: Annotated[
        Path | None,
        _make_recipe_option(
            "FILE", "A Keras model to distill. Without class names, it must have the data's order."
        ),
    ] = None,
    distillation: Annotated[
        float | None, _make_recipe_option("FRACTION", "The teacher's weight in the loss.")
    ] = None,
    steps_per_execution: Annotated[
        int | None, _make_recipe_option("N", "Steps per call; raise it on a GPU.")
    ] = None,
    keep: Annotated[
        float | None,
        _make_post_training_option(
            metavar="FRACTION",
            help="The fraction of in-distribution images that must be accepted. Default: 0.95, or "
            "0.9 with --groups.",
        ),
    ] = None,
    prune: Annotated[
        float | None,
        _make_post_training_option(
            metavar="FRACTION", help="Set this fraction of the device's weights to zero."
        ),
    ] = None,
    quantize_aware: Annotated[
        bool, _make_post_training_option("--quantize-aware", help="Fine-tune for int8.")
    ] = False,
    fine_tune_epochs: Annotated[
        int | None,
        _make_post_training_option(metavar="N", help="Epochs for --prune and --quantize-aware. Default: 1."),
    ] = None,
    seed: Annotated[
        int, _make_run_option("--seed", "Seeds the weights, the order and the augmentation.")
    ] = 0,
    all_gpus: Annotated[
        bool, _make_run_option("--all-gpus", "Distribute each batch over this machine's GPUs.")
    ] = False,
    overwrite: Annotated[
        bool, _make_run_option("--overwrite", "Replace another run that is in --out.")
    ] = False,
) -> None:
    """Train a model. Repeat the command to resume an interrupted run.

    SOURCE needs --method, unless it is a preset or another model that is already split.
    """
    source_options.check_model_file_exists(source)
    options = method_options.collect_options(
        option,
        channels,
        d=d,
        width=width,
        cut=cut,
        counterparts=counterparts,
        critic_weight=critic_weight,
        bits=bits,
        code_size=code_size,
        gamma=gamma,
    )
    if not is_split_source(source):
        if method is None:
            raise method_options.make_missing_method_error(source)
        method_options.validate_options(method, options, ignored_names=_ARCHITECTURE_OPTIONS)
    image_shape = source_options.parse_image_size(image_size)
    uses_compression = prune is not None or quantize_aware
    if keep is not None:
        check_true_positive_rate(keep)
    if fine_tune_epochs is not None and not uses_compression:
        raise RennError("--fine-tune-epochs requires --prune or --quantize-aware.")
    if fine_tune_epochs is not None and fine_tune_epochs < 1:
        raise RennError(f"--fine-tune-epochs must be at least 1. Received: {fine_tune_epochs}")
    if teacher is not None and distillation == 0:
        raise RennError("With --distillation 0, --teacher would not be used. Omit one of them.")
    if weight_decay and optimizer == "adam":
        raise RennError("--optimizer adam has no weight decay. Use adamw, or omit --weight-decay.")

    load_keras()
    import keras

    from renn_tf import training
    from renn_tf.data.class_selection import ClassDefaults
    from renn_tf.training import distributed, legacy_runs
    from renn_tf.training.run import check_seed
    from renn_tf.training.run_directory import RunDirectory
    from renn_tf.zoo import model_sources, recipes

    check_seed(seed)
    compression = None
    if uses_compression:
        from renn_tf.export.compression import Compression

        compression = Compression(prune, quantize_aware, fine_tune_epochs or 1)
    with suppress_native_stderr():
        strategy = training.strategy_from_environment(all_gpus)
    if steps_per_execution not in (None, 1) and distributed.is_multi_worker(strategy):
        raise RennError("Multi-worker training runs one step per call. Omit --steps-per-execution.")

    # Validate as much as possible before loading the data, which can require a long download.
    keras.utils.set_random_seed(seed)  # so that a run with --weights none can resume
    run_directory = RunDirectory(out, strategy)
    stored_settings = None if overwrite else run_directory.read_settings()
    request = model_sources.ModelRequest(
        source=source,
        method=method,
        options=options,
        image_size=image_shape,
        encoder_until=encoder_until,
        processor_until=processor_until,
        device_size=device_size,
        pixel_range=source_options.parse_pixel_range(pixel_range),
        weights=weights,
        unfreeze=unfreeze,
        teacher=teacher,
        legacy_settings=run_directory.read_legacy_settings(),
        is_resumed=stored_settings is not None,
    )
    training_source = model_sources.resolve_training_source(request)
    explicit_teacher = model_sources.load_teacher(request, training_source)
    recipe = recipes.for_model(
        training_source.architecture,
        training_source.method,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=training_source.learning_rate if learning_rate is None else learning_rate,
        optimizer=optimizer,
        schedule=schedule,
        weight_decay=weight_decay,
        label_smoothing=label_smoothing,
        shift=shift,
        flip=flip,
        steps_per_execution=steps_per_execution,
        distillation=distillation,
    )

    if stored_settings is None:
        class_defaults = ClassDefaults.from_provenance(training_source.data_provenance)
    else:
        class_defaults = ClassDefaults.from_provenance(stored_settings.origin, excludes_undecided=True)
    dataset = data_options.load_data(
        data,
        training_source.image_shape,
        groups=training_source.data_provenance.get("groups") if groups is None else groups,
        split_seed=training_source.data_provenance.get("split_seed") if split_seed is None else split_seed,
        data_dir=data_dir,
        manual_dir=manual_dir,
        file_column=file_column,
        label_column=label_column,
        exclude_classes=exclude_class,
        include_classes=include_class,
        class_defaults=class_defaults,
        fit=training_source.image_fit,
    )
    training_inputs = training_source.prepare_training(
        legacy_runs.restore_legacy_data(stored_settings, dataset)
    )
    teacher_model = training_inputs.teacher if explicit_teacher is None else explicit_teacher
    if distillation and teacher_model is None:
        raise RennError("This run has no teacher, so --distillation does not apply. Pass --teacher.")
    training.train(
        training_inputs.build,
        training_inputs.data,
        recipe,
        out,
        seed,
        strategy=strategy,
        overwrite=overwrite,
        teacher=teacher_model,
        compression=compression,
        keep=keep,
    )
    if distributed.is_chief(strategy):
        print(out / "model.keras")
