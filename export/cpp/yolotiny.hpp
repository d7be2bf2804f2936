// Runs a folder that `yolotiny export` wrote, from pixels to boxes. Every number comes from its export.json.
//
//   yolotiny::Detector detector("folder");
//   for (const yolotiny::Detection& one : detector.detect(bgr_image)) ...
//
// It needs C++17, OpenCV, nlohmann/json, and ONNX Runtime, or ncnn where YOLOTINY_NCNN is defined.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <iomanip>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <ostream>
#include <stdexcept>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>
#include <opencv2/imgproc.hpp>
#ifdef YOLOTINY_NCNN
#include <cpu.h>
#include <net.h>
#else
#include <onnxruntime_cxx_api.h>
#endif

#include "images.hpp"

namespace yolotiny {

using Json = nlohmann::ordered_json;
using Shape = std::vector<int64_t>;
// x1, y1, x2, y2
using Box = std::array<float, 4>;

struct Detection {
  Box box;
  float score;
  int class_id;
};

// Floats, or the bytes of an input that takes pixels. They lie end to end in `values`, which copies share.
struct Tensor {
  Shape shape;
  cv::Mat values;
  // Keeps alive the runtime's memory, if the values lie there.
  std::shared_ptr<void> owner = nullptr;

  static Tensor empty(const Shape& shape, int type = CV_32F) {
    const int size = std::accumulate(shape.begin(), shape.end(), 1, std::multiplies<>());
    return {shape, cv::Mat(1, size, type)};
  }
  size_t size() const { return values.total(); }
  float* floats() const { return reinterpret_cast<float*>(values.data); }
  float at(size_t place) const {
    if (place >= size()) throw std::out_of_range("A tensor is smaller than the export says. Copy the folder again.");
    return values.depth() == CV_8U ? values.data[place] : floats()[place];
  }
};
using Outputs = std::map<std::string, Tensor>;

inline Json read_json(const Path& path) {
  Json content = Json::parse(read_bytes(path), nullptr, false);
  if (!content.is_object()) fail(path.string(), " is damaged. Copy it again.");
  return content;
}

// ---- The network

#ifdef YOLOTINY_NCNN
class Network {
 public:
  static constexpr const char* kTarget = "ncnn";

  // `threads` is for each call. With 0, the runtime chooses.
  Network(const Path& folder, const std::string& input_name, int threads, bool is_int8) : input_name_(input_name) {
    // Half precision is faster on Arm, but it is not what the export was checked in.
    net_.opt.use_fp16_packed = net_.opt.use_fp16_storage = net_.opt.use_fp16_arithmetic = false;
    net_.opt.use_bf16_storage = false;
    if (threads) net_.opt.num_threads = threads;
    // With VNNI, plain int8 sums take half the time of Winograd's.
    net_.opt.use_winograd_convolution = !(is_int8 && ncnn::cpu_support_x86_avx512_vnni());
    if (net_.load_param((folder / "model.param").string().c_str()) ||
        net_.load_model((folder / "model.bin").string().c_str())) {
      fail("In ", folder.string(), ", model.param or model.bin is missing or damaged. Copy them again.");
    }
  }

  // ncnn pads each channel, so values are copied one channel at a time.
  Outputs run(const Tensor& input) const {
    const auto side = [&](int axis) { return static_cast<int>(input.shape[axis]); };
    ncnn::Mat image(side(3), side(2), side(1));
    const size_t area = input.shape[2] * input.shape[3];
    for (int plane = 0; plane < image.c; ++plane) {
      std::copy_n(input.floats() + plane * area, area, static_cast<float*>(image.channel(plane)));
    }
    ncnn::Extractor extractor = net_.create_extractor();
    extractor.input(input_name_.c_str(), image);
    Outputs outputs;
    for (const char* name : net_.output_names()) {
      ncnn::Mat raw;
      if (extractor.extract(name, raw)) fail("ncnn cannot compute ", name, ".");
      const Shape shape = raw.dims == 2 ? Shape{1, raw.h, raw.w} : Shape{1, raw.c, raw.h, raw.w};
      const Tensor& output = outputs[name] = Tensor::empty(shape);
      const size_t cells = raw.h * raw.w;
      for (int channel = 0; channel < raw.c; ++channel) {
        std::copy_n(static_cast<const float*>(raw.channel(channel)), cells, output.floats() + channel * cells);
      }
    }
    return outputs;
  }

 private:
  std::string input_name_;
  ncnn::Net net_;
};
#else
class Network {
 public:
  static constexpr const char* kTarget = "onnx";

  // `threads` is for each call. With 0, the runtime chooses.
  Network(const Path& folder, const std::string& input_name, int threads, bool /*is_int8*/)
      : input_name_(input_name),
        environment_(without_usage_reporting()),
        session_(environment_, (folder / "model.onnx").c_str(), options_for(threads)) {
    for (size_t place = 0; place < session_.GetOutputCount(); ++place) {
      output_names_.emplace_back(session_.GetOutputNameAllocated(place, Ort::AllocatorWithDefaultOptions()).get());
    }
  }

  // The outputs lie in the session's memory, so they must not outlive it.
  Outputs run(const Tensor& input) const {
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    const bool is_bytes = input.values.depth() == CV_8U;
    const auto image = Ort::Value::CreateTensor(
        memory, input.values.data, input.size() * input.values.elemSize(), input.shape.data(), input.shape.size(),
        is_bytes ? ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8 : ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
    const char* input_name = input_name_.c_str();
    std::vector<const char*> names;
    for (const std::string& name : output_names_) names.push_back(name.c_str());
    auto results = session_.Run(Ort::RunOptions(), &input_name, &image, 1, names.data(), names.size());
    Outputs outputs;
    for (size_t place = 0; place < results.size(); ++place) {
      const auto result = std::make_shared<Ort::Value>(std::move(results[place]));
      const auto facts = result->GetTensorTypeAndShapeInfo();
      const bool is_whole = facts.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
      const int count = static_cast<int>(facts.GetElementCount());
      cv::Mat values(1, count, is_whole ? CV_32S : CV_32F, result->GetTensorMutableData<char>());
      if (is_whole) values.convertTo(values, CV_32F);
      outputs[names[place]] = {facts.GetShape(), values, result};
    }
    return outputs;
  }

 private:
  static Ort::SessionOptions options_for(int threads) {
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(threads);
    return options;
  }

  static Ort::Env without_usage_reporting() {
#ifndef _WIN32
    // Newer releases read this as they start, which is before the call below can stop them.
    setenv("ORT_DISABLE_TELEMETRY", "1", 0);
#endif
    Ort::Env environment(ORT_LOGGING_LEVEL_ERROR, "yolotiny");
    environment.DisableTelemetryEvents();
    return environment;
  }

  std::string input_name_;
  Ort::Env environment_;
  mutable Ort::Session session_;
  std::vector<std::string> output_names_;
};
#endif

// ---- Heads

inline float sigmoid(float x) { return 1 / (1 + std::exp(std::min(-x, 80.f))); }

inline float limited_exp(float x) { return std::exp(std::min(x, 30.f)); }

// The values that make one box. In an output they lie `step` apart.
struct Row {
  const float* first;
  int64_t step;

  float operator[](int place) const { return first[place * step]; }
  Row from(int place) const { return {first + place * step, step}; }
};

// One raw output. Each cell of its grid holds a row for each anchor, or just one.
class Head {
 public:
  explicit Head(const Json& facts)
      : name(facts.at("name").get<std::string>()),
        anchors(facts.value("anchors", std::vector<std::array<float, 2>>{{1, 1}})),
        kind_(kind_named(facts.at("kind").get<std::string>())),
        stride_(facts.at("stride").get<float>()),
        scale_x_y_(facts.value("scale_x_y", 1.f)),
        offset_(facts.value("offset", 0.f)),
        first_bin_(facts.value("first_bin", 0.f)),
        bins_(facts.value("bins", 1)),
        squared_sizes_(facts.value("squared_sizes", false)),
        objectness_only_(facts.value("objectness_only", false)),
        root_score_(facts.value("root_score", false)),
        aligned_(facts.value("aligned", false)) {
    const Json& parts = facts.at("channels");
    const auto start = [&](const char* part, int width) {
      const int first = parts.at(part).at(0).get<int>();
      if (first < 0 || width < 1) fail("export.json is damaged at the channels of ", name, ". Copy it again.");
      row_width = std::max(row_width, first + width);
      return first;
    };
    classes_ = start("classes", class_count = facts.at("classes").get<int>());
    if (kind_ == Kind::kDistances) {
      distances_ = start("distances", 4 * bins_);
      if (aligned_) alignment_ = start("alignment", 1);
    } else {
      centre_ = start("centre", 2);
      size_ = start("size", 2);
      objectness_ = start("objectness", 1);
    }
    box_width = kind_ == Kind::kDistances ? distances_ + 4 * bins_ : std::max(centre_, size_) + 2;
  }

  Row class_logits(Row row) const { return row.from(classes_); }

  // Returns the logit that `may_pass` asks of a row, for it to reach a score.
  float floor(float score) const {
    const double chance = (root_score_ || aligned_ ? score * score : score) - 1e-9;
    return chance <= 0 ? -HUGE_VALF : chance >= 1 ? HUGE_VALF : std::log(chance / (1 - chance)) - 1e-4;
  }

  // Most rows end here, with no sigmoid.
  bool may_pass(Row row, float floor) const {
    if (kind_ != Kind::kDistances) return row[objectness_] > floor;
    int above = 0;
    for (int class_id = 0; class_id < class_count; ++class_id) above += row[classes_ + class_id] > floor;
    return above;
  }

  float score(Row row, int class_id) const {
    const float chance = sigmoid(row[classes_ + class_id]);
    if (kind_ == Kind::kDistances) return aligned_ ? std::sqrt(chance * sigmoid(row[alignment_]) + 1e-9f) : chance;
    if (objectness_only_ && class_count == 1) return sigmoid(row[objectness_]);
    const float product = chance * sigmoid(row[objectness_]);
    return root_score_ ? std::sqrt(product) : product;
  }

  // Returns a row's box in the input's pixels. `cell` is its column and its line in the grid.
  Box box(Row row, std::array<int64_t, 2> cell, std::array<float, 2> anchor) const {
    Box corners;
    for (int axis = 0; axis < 2; ++axis) {
      float point = cell[axis] + offset_;
      float before = 0;
      float after = 0;
      switch (kind_) {
        case Kind::kAnchors:
          point += (sigmoid(row[centre_ + axis]) - 0.5f) * scale_x_y_ + 0.5f;
          before = after = growth(row[size_ + axis]) * anchor[axis] / stride_ / 2;
          break;
        case Kind::kCentreAndSize:
          point += row[centre_ + axis];
          before = after = limited_exp(row[size_ + axis]) / 2;
          break;
        case Kind::kDistances:
          before = distance(row.from(distances_ + axis * bins_));
          after = distance(row.from(distances_ + (axis + 2) * bins_));
          break;
      }
      corners[axis] = (point - before) * stride_;
      corners[axis + 2] = (point + after) * stride_;
    }
    return corners;
  }

  std::string name;
  std::vector<std::array<float, 2>> anchors;
  int class_count = 0;
  int row_width = 0;
  // A split head's map of boxes holds only this start of each row.
  int box_width = 0;

 private:
  enum class Kind { kAnchors, kCentreAndSize, kDistances };

  static Kind kind_named(const std::string& name) {
    if (name == "anchor_head") return Kind::kAnchors;
    if (name == "centre_size_head") return Kind::kCentreAndSize;
    if (name == "distance_head") return Kind::kDistances;
    fail("This runner does not know a head of kind ", name, ". Use the one that came with the export.");
  }

  float growth(float logit) const {
    const float root = 2 * sigmoid(logit);
    return squared_sizes_ ? root * root : limited_exp(logit);
  }

  // One bin is the distance itself. Over several, it is the expectation under their softmax.
  float distance(Row logits) const {
    if (bins_ == 1) return logits[0];
    float largest = logits[0];
    for (int bin = 1; bin < bins_; ++bin) largest = std::max(largest, logits[bin]);
    float total = 0;
    float weighted = 0;
    for (int bin = 0; bin < bins_; ++bin) {
      const float weight = std::exp(logits[bin] - largest);
      total += weight;
      weighted += weight * (first_bin_ + bin);
    }
    return weighted / total;
  }

  Kind kind_;
  float stride_, scale_x_y_, offset_, first_bin_;
  int bins_;
  bool squared_sizes_, objectness_only_, root_score_, aligned_;
  // Where each part starts in a row.
  int classes_ = 0, centre_ = 0, size_ = 0, objectness_ = 0, distances_ = 0, alignment_ = 0;
};

// ---- From pixels to boxes

inline float area(const Box& box) { return std::max(box[2] - box[0], 0.f) * std::max(box[3] - box[1], 0.f); }

// Returns the IoU of two boxes. It is 0 where their classes keep them apart.
inline float overlap(const Detection& one, const Detection& other, bool agnostic) {
  if (!agnostic && one.class_id != other.class_id) return 0;
  const Box& a = one.box;
  const Box& b = other.box;
  const float shared = area({std::max(a[0], b[0]), std::max(a[1], b[1]), std::min(a[2], b[2]), std::min(a[3], b[3])});
  return shared / std::max(area(a) + area(b) - shared, 1e-9f);
}

inline void sort_best_first(std::vector<Detection>& found) {
  std::stable_sort(found.begin(), found.end(), [](const auto& a, const auto& b) { return a.score > b.score; });
}

// Keeps the best boxes, up to `most`, and drops each that overlaps a better one by more than `iou`.
inline std::vector<Detection> suppress(std::vector<Detection> found, float iou, bool agnostic, size_t most) {
  sort_best_first(found);
  std::vector<Detection> kept;
  for (const Detection& one : found) {
    if (kept.size() == most) break;
    const auto hides = [&](const Detection& better) { return overlap(one, better, agnostic) > iou; };
    if (std::none_of(kept.begin(), kept.end(), hides)) kept.push_back(one);
  }
  return kept;
}

constexpr size_t kMatrixCandidates = 1000;

// Matrix NMS: lowers the score of each box that overlaps a better one, and keeps the best that still pass.
inline std::vector<Detection> decay(std::vector<Detection> found, float sigma, bool agnostic,
                                    const std::vector<float>& thresholds, size_t most) {
  sort_best_first(found);
  found.resize(std::min(found.size(), kMatrixCandidates));
  // A box that is itself covered by a better one counts for less against those below it.
  std::vector<float> covered(found.size(), 0);
  std::vector<Detection> kept;
  for (size_t rank = 0; rank < found.size(); ++rank) {
    float factor = 1;
    for (size_t better = 0; better < rank; ++better) {
      const float iou = overlap(found[rank], found[better], agnostic);
      const float own = covered[better];
      const float linear = (1 - iou) / std::max(1 - own, 1e-9f);
      factor = std::min(factor, sigma ? std::exp((own * own - iou * iou) * sigma) : linear);
      covered[rank] = std::max(covered[rank], iou);
    }
    const Detection lowered{found[rank].box, found[rank].score * factor, found[rank].class_id};
    if (lowered.score > thresholds[lowered.class_id]) kept.push_back(lowered);
  }
  sort_best_first(kept);
  kept.resize(std::min(kept.size(), most));
  return kept;
}

// An image's pixels, and the size of its file, which is larger after a reduced decoding.
struct Source {
  cv::Mat pixels;
  cv::Size size;
};

// Any number of threads may call it at once.
class Detector {
 public:
  // `threads` is for each call. With 0, a call takes all cores.
  explicit Detector(const Path& folder, int threads = 0)
      : export_(read_export(folder)),
        network_(folder, export_.at("input").at("name").get<std::string>(), threads,
                 export_.at("precision") == "int8") {
    for (const Json& facts : export_.at("outputs")) heads_.emplace_back(facts);
  }

  // Returns the detections in BGR uint8 pixels, best first. `score` replaces the stored confidence thresholds.
  std::vector<Detection> detect(const cv::Mat& image, std::optional<float> score = {}) const {
    return detect(Source{image, image.size()}, score);
  }

  std::vector<Detection> detect(const Source& image, std::optional<float> score = {}) const {
    return postprocess(run(prepare(image.pixels)), image.pixels.size(), score, image.size);
  }

  // Reads a file. If the export says so, a large JPEG is decoded at a fraction of its size.
  Source read(const Path& path) const {
    const Bytes bytes = read_bytes(path);
    cv::Size size = export_.at("input").value("reduced", false) ? jpeg_size(bytes) : cv::Size();
    const int flags = size.empty() ? cv::IMREAD_COLOR : reduction(size);
    cv::Mat pixels = decode_image(bytes, path, flags);
    if (size.empty()) return {pixels, pixels.size()};
    if (int64_t{pixels.cols - pixels.rows} * (size.width - size.height) < 0) {
      // Its EXIF orientation has turned it, and so it may need another factor.
      std::swap(size.width, size.height);
      if (reduction(size) != flags) pixels = decode_image(bytes, path, reduction(size));
    }
    return {pixels, size};
  }

  std::string label(int class_id) const { return export_.at("labels").at(class_id).get<std::string>(); }

  // The three stages of `detect`.

  Tensor prepare(const cv::Mat& image) const {
    if (image.empty() || image.type() != CV_8UC3) fail("The image must have three channels of uint8, in BGR order.");
    const Json& input = export_.at("input");
    const cv::Rect placed = place(image.size());
    cv::Mat canvas(canvas_size(placed.size()), CV_8UC3, cv::Scalar::all(input.at("padding").get<int>()));
    cv::resize(image, canvas(placed), placed.size(), 0, 0, interpolation(input.at("interpolation").get<std::string>()));
    if (input.at("channels") == "grey") cv::cvtColor(canvas, canvas, cv::COLOR_BGR2GRAY);
    if (input.at("channels") == "rgb") cv::cvtColor(canvas, canvas, cv::COLOR_BGR2RGB);
    if (input.at("type") == "uint8") return {{1, canvas.rows, canvas.cols, canvas.channels()}, canvas.reshape(1, 1)};
    std::vector<cv::Mat> planes;
    cv::split(canvas, planes);
    const int batch = input.at("batch").get<int>();
    Tensor tensor = Tensor::empty({batch, canvas.channels(), canvas.rows, canvas.cols});
    for (size_t slot = 0; slot < batch * planes.size(); ++slot) {
      const size_t plane = slot % planes.size();
      const double scale = input.at("scale").at(plane).get<double>();
      const double mean = input.at("mean").at(plane).get<double>();
      cv::Mat target(canvas.size(), CV_32F, tensor.floats() + slot * canvas.total());
      planes[plane].convertTo(target, CV_32F, scale, -mean * scale);
    }
    return tensor;
  }

  // Returns an input of the full size.
  Tensor blank_input() const { return prepare(cv::Mat::zeros(input_size(), CV_8UC3)); }

  Outputs run(const Tensor& input) const { return network_.run(input); }

  // `size` is that of the pixels. The boxes are scaled to `source_size`, if there is one.
  std::vector<Detection> postprocess(const Outputs& outputs, cv::Size size, std::optional<float> score = {},
                                     cv::Size source_size = {}) const {
    const cv::Rect placed = place(size);
    if (!source_size.empty()) size = source_size;
    const std::array<float, 2> corner{static_cast<float>(placed.x), static_cast<float>(placed.y)};
    const std::array<float, 2> on_input{static_cast<float>(placed.width), static_cast<float>(placed.height)};
    const std::array<float, 2> on_image{static_cast<float>(size.width), static_cast<float>(size.height)};
    const auto clip = [&](Detection& one) {
      for (int side = 0; side < 4; ++side) {
        one.box[side] = std::clamp(one.box[side], corner[side % 2], corner[side % 2] + on_input[side % 2]);
      }
    };
    const std::vector<float> floors = thresholds(score);
    std::vector<Detection> found = candidates(outputs, floors);
    if (export_.at("output_kind") != "boxes") {
      if (export_.at("clip_before_nms").get<bool>()) std::for_each(found.begin(), found.end(), clip);
      const Json& limits = export_.at("thresholds");
      const size_t most = limits.at("max_boxes").get<size_t>();
      const Json& sigma = export_.at("box_rule").at("matrix_sigma");
      const bool agnostic = export_.at("box_rule").at("agnostic").get<bool>();
      found = sigma.is_null() ? suppress(std::move(found), limits.at("nms").get<float>(), agnostic, most)
                              : decay(std::move(found), sigma.get<float>(), agnostic, floors, most);
    }
    std::vector<Detection> seen;
    for (Detection& one : found) {
      clip(one);
      for (int side = 0; side < 4; ++side) {
        one.box[side] = (one.box[side] - corner[side % 2]) * on_image[side % 2] / on_input[side % 2];
      }
      // A box that lies wholly in the padding has nothing left.
      if (area(one.box) > 0) seen.push_back(one);
    }
    return seen;
  }

 private:
  static Json read_export(const Path& folder) {
    Json record = read_json(folder / "export.json");
    if (record.value("target", "") != Network::kTarget) {
      fail(folder.string(), " is no export to ", Network::kTarget,
           ", which this program was built for. Build the program in its own cpp folder.");
    }
    return record;
  }

  static int interpolation(const std::string& name) {
    if (name == "nearest") return cv::INTER_NEAREST;
    if (name == "linear") return cv::INTER_LINEAR;
    if (name == "cubic") return cv::INTER_CUBIC;
    if (name == "area") return cv::INTER_AREA;
    if (name == "lanczos") return cv::INTER_LANCZOS4;
    fail("export.json names an unknown interpolation, ", name, ". Copy it again.");
  }

  // Returns an output that has this many axes, and the size `width` along `axis`.
  static const Tensor& output(const Outputs& outputs, const std::string& name, size_t axes, int axis, int64_t width) {
    const auto found = outputs.find(name);
    if (found == outputs.end() || found->second.shape.size() != axes || found->second.shape[axis] != width) {
      fail("The model has no output ", name, " like the one that export.json describes. Copy both again.");
    }
    return found->second;
  }

  cv::Size input_size() const {
    return {export_.at("input").at("width").get<int>(), export_.at("input").at("height").get<int>()};
  }

  // Returns the size that an image has on the input.
  cv::Size scaled_size(cv::Size image) const {
    const cv::Size full = input_size();
    if (export_.at("input").at("resize") == "stretch") return full;
    const double scale = std::min(1.0 * full.width / image.width, 1.0 * full.height / image.height);
    // lrint rounds a half to the even side, as the reference does.
    return {std::max<int>(1, std::lrint(image.width * scale)), std::max<int>(1, std::lrint(image.height * scale))};
  }

  // Returns the first of the export's canvases that holds an image of this scaled size, or else the full input.
  cv::Size canvas_size(cv::Size scaled) const {
    for (const Json& sides : export_.at("input").value("canvases", Json::array())) {
      const cv::Size canvas(sides.at(0).get<int>(), sides.at(1).get<int>());
      if (canvas.width >= scaled.width && canvas.height >= scaled.height) return canvas;
    }
    return input_size();
  }

  // Returns where an image of this size lies on its canvas.
  cv::Rect place(cv::Size image) const {
    const cv::Size size = scaled_size(image);
    const cv::Size canvas = canvas_size(size);
    if (export_.at("input").at("resize") == "top-left") return {{0, 0}, size};
    return {{(canvas.width - size.width) / 2, (canvas.height - size.height) / 2}, size};
  }

  // Returns the flags that decode a JPEG as small as leaves 0.9 of the size that it will have on the input.
  int reduction(cv::Size image) const {
    const cv::Size needed = scaled_size(image);
    const double room = std::min(1.0 * image.width / needed.width, 1.0 * image.height / needed.height) / 0.9;
    if (room >= 8) return cv::IMREAD_REDUCED_COLOR_8;
    if (room >= 4) return cv::IMREAD_REDUCED_COLOR_4;
    return room >= 2 ? cv::IMREAD_REDUCED_COLOR_2 : cv::IMREAD_COLOR;
  }

  // Returns the score that each class must exceed.
  std::vector<float> thresholds(std::optional<float> score) const {
    const Json& stored = export_.at("thresholds");
    std::vector<float> floors(export_.at("labels").size(), score.value_or(stored.at("score").get<float>()));
    if (!score && stored.contains("class_scores")) stored.at("class_scores").get_to(floors);
    const Json& background = export_.at("box_rule").at("background");
    if (!background.is_null()) floors.at(background.get<size_t>()) = HUGE_VALF;
    return floors;
  }

  // Returns the boxes above their thresholds, in the input's pixels.
  std::vector<Detection> candidates(const Outputs& outputs, const std::vector<float>& thresholds) const {
    const int classes = static_cast<int>(thresholds.size());
    if (!classes || (!heads_.empty() && classes != heads_[0].class_count)) {
      fail("export.json has the wrong number of classes. Copy it again.");
    }
    const bool multilabel = export_.at("multilabel").get<bool>();
    const float lowest = *std::min_element(thresholds.begin(), thresholds.end());
    std::vector<Detection> found;
    // A score rises with its rank, so only each row's best class is scored at first.
    const auto add_row = [&](Row ranks, const auto& score_of, const auto& box_of) {
      int best = 0;
      float best_rank = ranks[0];
      for (int class_id = 1; class_id < classes; ++class_id) {
        if (ranks[class_id] > best_rank) best_rank = ranks[best = class_id];
      }
      if (!(score_of(best) > lowest)) return;
      const Box box = box_of();
      for (int class_id = multilabel ? 0 : best; class_id < (multilabel ? classes : best + 1); ++class_id) {
        const float score = score_of(class_id);
        if (score > thresholds[class_id]) found.push_back({box, score, class_id});
      }
    };
    const auto add_scored_row = [&](Row scores, const auto& box_of) {
      add_row(scores, [&](int class_id) { return scores[class_id]; }, box_of);
    };

    if (export_.at("output_kind") == "heads") {
      const bool channels_last = export_.at("input").at("layout") == "NHWC";
      for (const Head& head : heads_) {
        const int64_t width = head.anchors.size() * head.row_width;
        const Tensor& raw = output(outputs, head.name, 4, channels_last ? 3 : 1, width);
        const int64_t columns = raw.shape[channels_last ? 2 : 3];
        const int64_t cells = raw.shape[channels_last ? 1 : 2] * columns;
        const float floor = head.floor(lowest);
        for (size_t slot = 0; slot < head.anchors.size(); ++slot) {
          for (int64_t cell = 0; cell < cells; ++cell) {
            const Row of_cell = channels_last ? Row{raw.floats() + cell * width, 1} : Row{raw.floats() + cell, cells};
            const Row row = of_cell.from(slot * head.row_width);
            if (!head.may_pass(row, floor)) continue;
            add_row(
                head.class_logits(row), [&](int class_id) { return head.score(row, class_id); },
                [&] { return head.box(row, {cell % columns, cell / columns}, head.anchors[slot]); });
          }
        }
      }
      return found;
    }
    if (export_.at("output_kind") == "split") {
      for (const Head& head : heads_) {
        const int64_t slots = head.anchors.size();
        const Tensor& boxes = output(outputs, head.name + "_boxes", 4, 1, slots * head.box_width);
        const Tensor& scores = output(outputs, head.name + "_classes", 4, 1, slots * classes);
        const int64_t columns = boxes.shape[3];
        const int64_t cells = boxes.shape[2] * columns;
        if (scores.shape[2] * scores.shape[3] != cells) fail("The maps of ", head.name, " differ. Copy it again.");
        for (int64_t slot = 0; slot < slots; ++slot) {
          for (int64_t cell = 0; cell < cells; ++cell) {
            const Row row = Row{boxes.floats() + cell, cells}.from(slot * head.box_width);
            const Row chances = Row{scores.floats() + cell, cells}.from(slot * classes);
            const std::array<int64_t, 2> place{cell % columns, cell / columns};
            add_scored_row(chances, [&] { return head.box(row, place, head.anchors[slot]); });
          }
        }
      }
      return found;
    }
    if (export_.at("output_kind") == "ultralytics") {
      const Tensor& table = output(outputs, "output0", 3, 1, 4 + classes);
      const auto unit = export_.at("box_unit").get<std::array<float, 2>>();
      for (int64_t place = 0; place < table.shape[2]; ++place) {
        // A centre, a size and the scores.
        const Row row{table.floats() + place, table.shape[2]};
        const auto edge = [&](int axis, float side) { return (row[axis] + side * row[axis + 2] / 2) * unit[axis]; };
        add_scored_row(row.from(4), [&] { return Box{edge(0, -1), edge(1, -1), edge(0, 1), edge(1, 1)}; });
      }
      return found;
    }
    const Tensor& boxes = output(outputs, "boxes", 3, 2, 4);
    const int64_t rows = boxes.shape[1];
    const Tensor* table = export_.at("output_kind") == "decoded" ? &output(outputs, "scores", 3, 2, classes) : nullptr;
    if (table && table->shape[1] != rows) fail("The model has another number of scores than of boxes. Copy it again.");
    for (int64_t row = 0; row < rows; ++row) {
      const float* corners = boxes.floats() + 4 * row;
      const Box box{corners[0], corners[1], corners[2], corners[3]};
      if (table) {
        add_scored_row({table->floats() + row * classes, 1}, [&] { return box; });
      } else {
        const int class_id = static_cast<int>(output(outputs, "class_ids", 2, 1, rows).at(row));
        const float score = output(outputs, "scores", 2, 1, rows).at(row);
        if (class_id >= 0 && score > thresholds.at(class_id)) found.push_back({box, score, class_id});
      }
    }
    return found;
  }

  Json export_;
  Network network_;
  std::vector<Head> heads_;
};

// ---- The self-test. Each stage is tested alone, so that a failure names the one at fault.

class SelfTest {
 public:
  SelfTest(const Path& folder, const Json& expected, const Detector& detector)
      : folder_(folder), expected_(expected), detector_(detector) {}

  void check_decoding() const {
    for (const Json& image : expected_.at("images")) {
      cv::Mat rgb;
      cv::cvtColor(read(image), rgb, cv::COLOR_BGR2RGB);
      const Tensor pixels{{rgb.rows, rgb.cols, 3}, rgb.reshape(1, 1)};
      require_close(pixels, image.at("pixels"), file(image),
                    "Look at the file, the colour order and the EXIF orientation.");
    }
  }

  void check_preprocessing() const {
    for (const Json& image : expected_.at("images")) {
      require_close(detector_.prepare(read(image)), image.at("input"), "the input for " + file(image),
                    "Look at the channel order, the resize, the padding, the mean and the scale.");
    }
  }

  void check_postprocessing() const {
    if (read_json(folder_ / "export.json").at("labels") != expected_.at("labels")) {
      fail("export.json has other labels than the export had, or another order. Copy it again.");
    }
    const Json& test = expected_.at("postprocessing");
    Outputs outputs;
    for (const auto& [name, given] : test.at("outputs").items()) {
      Tensor& tensor = outputs[name] = Tensor::empty(given.at("shape").get<Shape>());
      std::vector<float> values(tensor.size(), given.at("fill").get<float>());
      for (size_t entry = 0; entry < given.at("places").size(); ++entry) {
        values.at(given.at("places").at(entry).get<size_t>()) = given.at("values").at(entry).get<float>();
      }
      std::copy(values.begin(), values.end(), tensor.floats());
    }
    const auto found = detector_.postprocess(outputs, {test.at("width").get<int>(), test.at("height").get<int>()});
    const Json& wanted = test.at("detections");
    const size_t missing = count_missing(wanted, found, test.at("tolerance"));
    if (missing || found.size() != wanted.size()) {
      fail("given outputs that hold ", wanted.size(), " boxes, it finds ", found.size(), " and misses ", missing,
           ". Look at the anchors, the thresholds, NMS, and the way back to the image's pixels.");
    }
  }

  // Returns the verdict's words.
  std::string check_network() const {
    const char* advice = "The weights are damaged, or the runtime uses another number format.";
    const Outputs outputs = detector_.run(sample());
    for (const auto& [name, values] : expected_.at("outputs").items()) {
      require_close(outputs.at(name), values, name + " for sample.npy", advice);
    }
    for (const auto& [name, checksum] : expected_.at("crc32").items()) {
      if (crc32(read_bytes(folder_ / name)) != checksum.get<uint32_t>()) {
        fail(name, " has changed since the export. Copy it again, or take it out of `crc32`.");
      }
    }
    size_t wanted = 0;
    size_t missing = 0;
    for (const Json& image : expected_.at("images")) {
      const auto found = detector_.detect(read(image), image.at("score").get<float>());
      wanted += image.at("detections").size();
      missing += count_missing(image.at("detections"), found, expected_.at("tolerance"));
    }
    if (missing > expected_.at("share_missing").get<double>() * wanted) {
      fail(missing, " of the ", wanted, " boxes in the images are not found. ", advice);
    }
    if (!wanted) return "every stage is right, but boxes from images were skipped: the model finds none in these";
    return "every stage is right, and " + std::to_string(wanted - missing) + " of the reference's " +
           std::to_string(wanted) + " boxes are found";
  }

  double milliseconds_per_image() const {
    const auto start = std::chrono::steady_clock::now();
    for (const Json& image : expected_.at("images")) detector_.detect(read(image));
    const std::chrono::duration<double, std::milli> spent = std::chrono::steady_clock::now() - start;
    return spent.count() / expected_.at("images").size();
  }

 private:
  static std::string file(const Json& image) { return image.at("file").get<std::string>(); }

  cv::Mat read(const Json& image) const { return read_image(folder_ / file(image)); }

  // A .npy file ends in its values.
  Tensor sample() const {
    const Tensor tensor = detector_.blank_input();
    const Bytes bytes = read_bytes(folder_ / "sample.npy");
    const size_t size = tensor.size() * tensor.values.elemSize();
    if (bytes.size() < size) fail("sample.npy is cut short. Copy it again.");
    std::memcpy(tensor.values.data, &bytes[bytes.size() - size], size);
    return tensor;
  }

  static uint32_t crc32(const Bytes& bytes) {
    uint32_t sum = 0xFFFFFFFF;
    for (const uint8_t byte : bytes) {
      sum ^= byte;
      for (int bit = 0; bit < 8; ++bit) sum = (sum >> 1) ^ ((sum & 1) * 0xEDB88320);
    }
    return ~sum;
  }

  // Compares every `step`th value of a tensor with the reference's, by their root mean square difference.
  static void require_close(const Tensor& tensor, const Json& expected, const std::string& subject,
                            const char* advice) {
    if (tensor.shape != expected.at("shape").get<Shape>()) {
      fail(subject, " has shape ", Json(tensor.shape), ", not ", expected.at("shape"), ". ", advice);
    }
    const auto values = expected.at("values").get<std::vector<double>>();
    const size_t step = expected.at("step").get<size_t>();
    double squares = 0;
    for (size_t place = 0; place < values.size(); ++place) {
      squares += std::pow(tensor.at(place * step) - values[place], 2);
    }
    const double error = std::sqrt(squares / values.size());
    const double allowed = expected.at("tolerance").get<double>();
    if (!(error <= allowed)) {
      fail(std::setprecision(3), subject, " is off by ", error, ", where ", allowed, " is allowed. ", advice);
    }
  }

  // Counts the wanted detections that have no like one among those found.
  static size_t count_missing(const Json& wanted, const std::vector<Detection>& found, const Json& tolerance) {
    return std::count_if(wanted.begin(), wanted.end(), [&](const Json& one) {
      const Box box = one.at("box").get<Box>();
      const float score = one.at("score").get<float>();
      const float longer_side = std::max(box[2] - box[0], box[3] - box[1]);
      const float share_of_size = tolerance.at("share_of_size").get<float>();
      const float reach = tolerance.at("pixels").get<float>() + share_of_size * longer_side;
      const auto is_near = [&](float side, float other) { return std::abs(side - other) <= reach; };
      return std::none_of(found.begin(), found.end(), [&](const Detection& other) {
        return one.at("class_id") == other.class_id &&
               std::abs(score - other.score) <= tolerance.at("share_of_score").get<float>() * score &&
               std::equal(box.begin(), box.end(), other.box.begin(), is_near);
      });
    });
  }

  Path folder_;
  const Json& expected_;
  const Detector& detector_;
};

// Tests this device against the folder's check/. Prints the verdict and the time per image, and says if it passed.
inline bool self_test(const Path& folder, std::ostream& out, int threads = 0) {
  const char* stage = "reading check/expected.json";
  Json expected;
  std::optional<Detector> detector;
  bool passed = false;
  try {
    expected = read_json(folder / "check" / "expected.json");
    stage = "the network";
    const SelfTest test(folder, expected, detector.emplace(folder, threads));
    stage = "decoding the image";
    test.check_decoding();
    stage = "preprocessing";
    test.check_preprocessing();
    stage = "post-processing";
    test.check_postprocessing();
    stage = "the network";
    const std::string verdict = test.check_network();
    out << "pass: " << verdict << "\n";
    passed = true;
  } catch (const std::exception& error) {
    out << "fail in " << stage << ": " << error.what() << "\n";
  }
  if (!detector) return false;
  try {
    const double milliseconds = SelfTest(folder, expected, *detector).milliseconds_per_image();
    out << std::round(milliseconds * 10) / 10 << " ms per image, from file to boxes\n";
  } catch (const std::exception&) {
    // After some failures there is nothing to time.
  }
  return passed;
}

}  // namespace yolotiny
