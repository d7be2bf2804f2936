"""Write one data set in each format, as its tool would."""

import json

from PIL import Image

NAMES = ("zebra", "hot dog", "猫")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def draw(folder, images):
    """`images` maps each stem to its width, its height, and its boxes as x1, y1, x2, y2, class."""
    folder.mkdir(parents=True, exist_ok=True)
    for stem, (width, height, _) in images.items():
        Image.new("RGB", (width, height)).save(folder / f"{stem}.jpg")


def xml_of(stem, width, height, boxes):
    objects = "".join(
        f"<object><name>{NAMES[label]}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax>"
        f"<ymax>{y2}</ymax></bndbox></object>"
        for x1, y1, x2, y2, label in boxes
    )
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation><filename>{stem}.jpg</filename>{size}{objects}</annotation>"


def yolo_labels(folder, images):
    for stem, (width, height, boxes) in images.items():
        rows = [
            f"{label} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} {(x2 - x1) / width} {(y2 - y1) / height}\n"
            for x1, y1, x2, y2, label in boxes
        ]
        write(folder / f"{stem}.txt", "".join(rows))


def coco(root, images):
    draw(root / "val2017", images)
    entries = [{"id": stem, "file_name": f"{stem}.jpg", "width": w, "height": h} for stem, (w, h, _) in images.items()]
    annotations = [
        {"image_id": stem, "category_id": 2 * label + 5, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for stem, (_, _, boxes) in images.items()
        for x1, y1, x2, y2, label in boxes
    ]
    categories = [{"id": 2 * label + 5, "name": name, "supercategory": "all"} for label, name in enumerate(NAMES)]
    content = {"images": entries, "annotations": annotations, "categories": [{"id": 1, "name": "all"}, *categories]}
    write(root / "annotations/instances_val2017.json", json.dumps(content))
    return root


def voc(root, images):
    draw(root / "JPEGImages", images)
    for stem, image in images.items():
        write(root / f"Annotations/{stem}.xml", xml_of(stem, *image))
    return root


def voc_split_list(root, images):
    return write(voc(root, images) / "ImageSets/Main/val.txt", "\n".join(images))


def voc_pairs(root, images):
    lines = [f"D:\\my data\\JPEGImages\\{stem}.jpg D:\\my data\\Annotations\\{stem}.xml" for stem in images]
    return write(voc(root, images) / "val.txt", "\n".join(lines))


def data_yaml(root, images):
    draw(root / "images/val", images)
    yolo_labels(root / "labels/val", images)
    names = "".join(f"  {label}: {name}\n" for label, name in enumerate(NAMES))
    return write(root / "data.yaml", f"path: /content/set\ntrain: images/train\nval: images/val\nnames:\n{names}")


def yolo_split_folder(root, images):
    return data_yaml(root, images).parent / "images/val"


def obj_data(root, images):
    draw(root / "obj", images)
    yolo_labels(root / "obj", images)
    write(root / "my.names", "\n".join(NAMES))
    write(root / "test.txt", "".join(f"/home/someone/darknet/data/obj/{stem}.jpg\n" for stem in images))
    return write(root / "obj.data", "classes= 3\nvalid  = data/test.txt\nnames = data/my.names\n")


def plain_list(root, images):
    draw(root / "img", images)
    write(root / "classes.txt", "\n".join(NAMES))
    lines = [
        f"img/{stem}.jpg " + " ".join(",".join(map(str, box)) for box in boxes)
        for stem, (_, _, boxes) in images.items()
    ]
    return write(root / "list.txt", "\n".join(lines))


def json_list(root, images):
    draw(root / "img", images)
    lines = []
    for stem, (_, _, boxes) in images.items():
        marks = [json.dumps({"value": NAMES[box[4]], "coordinate": [box[:2], box[2:4]]}) for box in boxes]
        lines.append("\t".join([f"img/{stem}.jpg", *marks]))
    return write(root / "eval.txt", "\n".join(lines))


def labelme(root, images):
    draw(root, images)
    for stem, (width, height, boxes) in images.items():
        shapes = [
            {"label": NAMES[label], "points": [[x2, y1], [x1, y2], [x1, y1]], "shape_type": "polygon"}
            for x1, y1, x2, y2, label in boxes
        ]
        content = {"shapes": shapes, "imagePath": "..\\old name.jpg", "imageWidth": width, "imageHeight": height}
        write(root / f"{stem}.json", json.dumps(content))
    return root


def label_studio(root, images):
    draw(root / "photos", images)
    tasks = []
    for stem, (width, height, boxes) in images.items():
        results = []
        for x1, y1, x2, y2, label in boxes:
            shares = {"x": x1 / width, "y": y1 / height, "width": (x2 - x1) / width, "height": (y2 - y1) / height}
            value = {key: 100 * share for key, share in shares.items()}
            results.append({"value": {**value, "rectanglelabels": [NAMES[label]]}})
        address = f"/data/upload/3/0a1b2c3d-{stem}.jpg".replace(" ", "%20")
        tasks.append({"data": {"image": address}, "annotations": [{"result": results}]})
    return write(root / "project.json", json.dumps(tasks))


WRITERS = [
    coco,
    voc,
    voc_split_list,
    voc_pairs,
    data_yaml,
    yolo_split_folder,
    obj_data,
    plain_list,
    json_list,
    labelme,
    label_studio,
]
