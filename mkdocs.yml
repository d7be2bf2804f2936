site_name: yolotiny
site_dir: build/site
strict: true
use_directory_urls: false

theme:
  name: material
  # The site loads nothing from another.
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - Import a model: [checkpoint.md, paddledetection.md, onnx.md]
  - Check it: [evaluate.md, gate.md]
  - Run and deploy it: [faster.md, specialise.md, device.md, camera.md, deployment.md]
  - training.md
  - python.md
  - Reference: [predicting.md, formats.md, data.md, errors.md, reference.md, architecture.md]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
