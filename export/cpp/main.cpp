// Prints a line of JSON for each image or frame, or tests this device against the reference's answers in check/.
#include <condition_variable>
#include <deque>
#include <future>
#include <iostream>
#include <mutex>
#include <thread>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "video.hpp"
#include "yolotiny.hpp"

namespace {

using yolotiny::Json;
using yolotiny::Path;

const char* const kUsage =
    "usage: detect FOLDER [--score X] [--threads N] [--max-frames N] SOURCE...\n"
    "       detect FOLDER --check\n"
    "FOLDER holds export.json. X is a confidence threshold from 0 to 1, in place of the stored ones.\n"
    "A source is an image, a folder or a video. A camera's number or a stream's URL must be the only one.\n";

struct Options {
  std::vector<std::string> sources;
  std::optional<float> score;
  int threads = cv::getNumberOfCPUs();
  int64_t max_frames = INT64_MAX;
  bool checks = false;
};

double rounded(double value, double steps) { return std::round(value * steps) / steps; }

Json failure(const std::string& source, const std::string& error) {
  return {{"source", source}, {"width", nullptr}, {"height", nullptr}, {"detections", Json::array()}, {"error", error}};
}

// Completes a line as `yolotiny predict` prints it.
Json with_detections(Json line, const yolotiny::Detector& detector, const yolotiny::Source& image,
                     std::optional<float> score) {
  line["width"] = image.size.width;
  line["height"] = image.size.height;
  line["detections"] = Json::array();
  for (const yolotiny::Detection& one : detector.detect(image, score)) {
    Json box;
    for (const float side : one.box) box.push_back(rounded(side, 100));
    line["detections"].push_back({
        {"label", detector.label(one.class_id)},
        {"class_id", one.class_id},
        {"score", rounded(one.score, 1e5)},
        {"box", box},
    });
  }
  return line;
}

bool is_image_name(const Path& path) {
  static const std::regex suffixes(R"(\.(jpe?g|jfif|png|bmp|webp|tiff?|gif|ppm|pgm|hei[cf]|avif))", std::regex::icase);
  return std::regex_match(path.extension().string(), suffixes);
}

// Puts the images at any depth in place of each folder, sorted, without hidden ones.
std::vector<std::string> without_folders(const std::vector<std::string>& sources) {
  std::vector<std::string> files;
  for (const std::string& source : sources) {
    std::error_code error;
    if (!std::filesystem::is_directory(source, error)) {
      files.push_back(source);
      continue;
    }
    std::vector<Path> images;
    for (std::filesystem::recursive_directory_iterator entry(source), end; entry != end; ++entry) {
      if (entry->path().filename().string()[0] == '.') {
        entry.disable_recursion_pending();
      } else if (!entry->is_directory() && is_image_name(entry->path())) {
        images.push_back(entry->path());
      }
    }
    if (images.empty()) yolotiny::fail(source, " holds no images. Check the path.");
    std::sort(images.begin(), images.end());
    for (const Path& image : images) files.push_back(image.string());
  }
  return files;
}

// Makes lines on some threads, and prints them in order. With one, each line is made and printed at once.
class Printer {
 public:
  explicit Printer(size_t threads) : most_pending_(threads > 1 ? kAhead * threads : 0) {
    while (threads > 1 && workers_.size() < threads) workers_.emplace_back([this] { work(); });
  }

  ~Printer() {
    // An empty job ends a thread.
    for (size_t count = 0; count < workers_.size(); ++count) hand_over({});
    for (std::thread& worker : workers_) worker.join();
  }

  void add(std::function<Json()> make) {
    Job job(std::move(make));
    pending_.push_back(job.get_future());
    workers_.empty() ? job() : hand_over(std::move(job));
    if (pending_.size() > most_pending_) print_next();
  }

  // Returns the exit status.
  int finish() {
    while (!pending_.empty()) print_next();
    return status_;
  }

 private:
  using Job = std::packaged_task<Json()>;
  // How many images each thread may be given before the first of them is printed.
  static constexpr size_t kAhead = 4;

  void hand_over(Job job) {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    changed_.notify_one();
  }

  Job take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !jobs_.empty(); });
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    return job;
  }

  void work() {
    for (Job job = take(); job.valid(); job = take()) job();
  }

  void print_next() {
    std::future<Json> next = std::move(pending_.front());
    pending_.pop_front();
    const Json line = next.get();
    std::cout << line.dump(-1, ' ', true, Json::error_handler_t::replace) << std::endl;
    if (line.contains("error")) status_ = 2;
  }

  size_t most_pending_;
  std::deque<std::future<Json>> pending_;
  std::deque<Job> jobs_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::thread> workers_;
  int status_ = 0;
};

void add_image(Printer& printer, const yolotiny::Detector& detector, const std::string& path, const Options& options) {
  printer.add([&, path] {
    yolotiny::Source image;
    try {
      image = detector.read(path);
    } catch (const std::exception& error) {
      return failure(path, error.what());
    }
    return with_detections({{"source", path}}, detector, image, options.score);
  });
}

void add_frames(Printer& printer, const yolotiny::Detector& detector, const std::string& source,
                const Options& options) {
  const std::string label = yolotiny::is_live(source) ? yolotiny::live_label(source) : source;
  int64_t count = 0;
  try {
    yolotiny::read_frames(source, [&](const yolotiny::Frame& frame) {
      const Json line{{"source", label}, {"frame", frame.number}, {"time", rounded(frame.time, 1e6)}};
      const yolotiny::Source image{frame.pixels, frame.pixels.size()};
      printer.add([&, line, image] { return with_detections(line, detector, image, options.score); });
      return ++count < options.max_frames;
    });
  } catch (const std::exception& error) {
    printer.add([line = failure(label, error.what())] { return line; });
  }
}

// A buffer that is new each time costs a page fault for every 4 KiB. A thread's own heap holds none above 64 MiB.
void reuse_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_ARENA_MAX, 1);
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT32_MAX);
#endif
}

int print_detections(const std::string& folder, const Options& options) {
  const std::vector<std::string> sources = without_folders(options.sources);
  const bool is_live = yolotiny::is_live(sources[0]);
  // Images side by side, each on a core of its own, go faster than one after the other on all. Live ones would lag.
  const bool is_many = sources.size() >= static_cast<size_t>(options.threads) || yolotiny::is_video(sources[0]);
  const int streams = is_live ? 1 : is_many ? options.threads : static_cast<int>(sources.size());
  cv::setNumThreads(1);
  reuse_freed_memory();
  const yolotiny::Detector detector(folder, options.threads / streams);
  Printer printer(streams);
  for (const std::string& source : sources) {
    (is_live || yolotiny::is_video(source) ? add_frames : add_image)(printer, detector, source, options);
  }
  return printer.finish();
}

std::optional<Options> parse(int count, char** arguments) {
  Options options;
  bool is_usable = true;
  for (int place = 2; place < count; ++place) {
    const std::string word = arguments[place];
    if (word == "--check") {
      options.checks = true;
    } else if (word == "--score" && place + 1 < count) {
      char* rest = nullptr;
      const float score = std::strtof(arguments[++place], &rest);
      is_usable &= rest != arguments[place] && !*rest && score >= 0 && score <= 1;
      options.score = score;
    } else if (word == "--threads" && place + 1 < count) {
      options.threads = std::atoi(arguments[++place]);
    } else if (word == "--max-frames" && place + 1 < count) {
      options.max_frames = std::atoll(arguments[++place]);
    } else {
      is_usable &= word.rfind("--", 0) != 0;
      options.sources.push_back(word);
    }
  }
  const auto& sources = options.sources;
  is_usable &= sources.size() < 2 || std::none_of(sources.begin(), sources.end(), yolotiny::is_live);
  is_usable &= options.threads >= 1 && options.max_frames >= 1 && options.checks == sources.empty();
  return is_usable ? std::optional(options) : std::nullopt;
}

}  // namespace

int main(int count, char** arguments) {
  const std::optional<Options> options = parse(count, arguments);
  if (!options) {
    std::cerr << kUsage;
    return 2;
  }
  try {
    if (options->checks) return yolotiny::self_test(arguments[1], std::cout, options->threads) ? 0 : 1;
    return print_detections(arguments[1], *options);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 2;
  }
}
