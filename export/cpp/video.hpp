// Frames from a video file, a camera or a stream. Reading them needs OpenCV's videoio, and YOLOTINY_VIDEO defined.
#pragma once

#include <atomic>
#include <cctype>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <regex>
#include <thread>
#include <utility>

#ifdef YOLOTINY_VIDEO
#include <opencv2/videoio.hpp>
#endif

#include "images.hpp"

namespace yolotiny {

struct Frame {
  int64_t number;
  // In seconds from the start.
  double time;
  cv::Mat pixels;
};
// Takes a frame, and says whether it wants another.
using TakeFrame = std::function<bool(const Frame&)>;

// Returns the number of the camera that `0`, `camera:0` or `/dev/video0` names.
inline std::optional<int> camera_number(const std::string& source) {
  static const std::regex camera(R"((camera:|/dev/video)?(\d{1,3}))");
  std::smatch match;
  std::error_code error;
  const bool is_file = std::filesystem::is_regular_file(source, error) || std::filesystem::is_directory(source, error);
  return !is_file && std::regex_match(source, match, camera) ? std::optional(std::stoi(match[2])) : std::nullopt;
}

inline bool is_live(const std::string& source) {
  static const std::regex stream("^(rtsps?|rtmps?|https?|tcp|udp|rtp|srt)://", std::regex::icase);
  return camera_number(source) || std::regex_search(source, stream);
}

// Names a camera or a stream, without any password or token in its URL.
inline std::string live_label(const std::string& source) {
  if (const auto number = camera_number(source)) return "camera:" + std::to_string(*number);
  // A password may hold a slash, which a port before the path does not.
  const std::regex login(R"(//([^/:]*:(?!\d*/).*@|[^/]*@))");
  const std::regex secret("((pass(wor)?d?|pwd|token)=)[^&/]*", std::regex::icase);
  const std::string open = std::regex_replace(source, login, "//", std::regex_constants::format_first_only);
  return std::regex_replace(open.substr(0, open.find('?')), secret, "$1");
}

// Returns `count` bytes of a file. Past its end they are 0.
inline Bytes bytes_at(std::ifstream& file, uint64_t at, size_t count) {
  Bytes bytes(count);
  file.clear();
  file.seekg(at).read(reinterpret_cast<char*>(bytes.data()), count);
  return bytes;
}

// Knows a video by its first bytes. A playlist would make FFmpeg fetch what it lists, so no other file is handed over.
inline bool is_video(const Path& path) {
  std::ifstream file(path, std::ios::binary);
  const Bytes head = bytes_at(file, 0, 400);
  const auto has_any = [&](size_t at, std::initializer_list<std::string_view> marks) {
    return std::any_of(marks.begin(), marks.end(), [&](std::string_view mark) { return holds(head, at, mark); });
  };
  const bool is_mp4 = has_any(4, {"ftyp", "moov", "mdat", "wide", "free"}) && !has_any(8, {"hei", "mif1", "avi"});
  const bool is_transport_stream = !holds(head, 0, "GIF8") && head[0] == 'G' && head[188] == 'G' && head[376] == 'G';
  const bool is_bare_stream = number_at(head, 0, 3) == 1 || number_at(head, 0, 4) == 1;
  const Path suffix = path.extension();
  const bool is_motion_jpeg = holds(head, 0, "\xFF\xD8") && (suffix == ".mjpeg" || suffix == ".mjpg");
  return is_mp4 || is_transport_stream || is_bare_stream || is_motion_jpeg || holds(head, 8, "AVI ") ||
         has_any(0, {"\x1A\x45\xDF\xA3", "FLV\x01", "\x30\x26\xB2\x75", "OggS"});
}

// Says whether an MP4, an AVI or a Matroska file is shorter than it declares. FFmpeg would take the cut for its end.
inline bool is_cut_video(const Path& path) {
  const uint64_t size = std::filesystem::file_size(path);
  std::ifstream file(path, std::ios::binary);
  Bytes head = bytes_at(file, 0, 128);
  if (holds(head, 0, "RIFF")) return 8 + number_at(head, 4, 4, true) > size;
  for (size_t at = 4; holds(head, 0, "\x1A\x45\xDF\xA3") && at < head.size(); ++at) {
    // The segment's length, in eight bytes. A recorder that writes as it goes fills them with ones.
    if (!holds(head, at, "\x18\x53\x80\x67\x01")) continue;
    const uint64_t length = number_at(head, at + 5, 7);
    return length != (uint64_t{1} << 56) - 1 && at + 12 + length > size;
  }
  uint64_t end = 0;
  while (end < size && std::all_of(&head[4], &head[8], [](uint8_t byte) { return std::isalnum(byte); })) {
    const uint64_t length = number_at(head, 0, 4) == 1 ? number_at(head, 8, 8) : number_at(head, 0, 4);
    if (length > size - end) return true;
    if (!length) break;
    head = bytes_at(file, end += length, 16);
  }
  return false;
}

#ifdef YOLOTINY_VIDEO

// Returns the frame that was grabbed, in the shape in which a player shows it.
inline cv::Mat grabbed(cv::VideoCapture& capture) {
  cv::Mat pixels;
  capture.retrieve(pixels);
  double aspect = capture.get(cv::CAP_PROP_SAR_NUM) / capture.get(cv::CAP_PROP_SAR_DEN);
  if (static_cast<int>(capture.get(cv::CAP_PROP_ORIENTATION_META)) % 180) aspect = 1 / aspect;
  const double stretch = std::max(aspect, 1 / aspect);
  if (!pixels.empty() && stretch > 1.02 && stretch <= 4) {
    cv::resize(pixels, pixels, {}, std::max(aspect, 1.0), std::max(1 / aspect, 1.0));
  }
  return pixels;
}

// Hands `take` every frame of a file. One that is cut short fails after its last.
inline void read_video(const Path& path, const TakeFrame& take) {
  // OpenCV tells neither a broken frame nor a long pause from the end.
  constexpr int kMostFailedReads = 2000;
  // An absolute path cannot be taken for a URL.
  cv::VideoCapture capture(std::filesystem::absolute(path).string(), cv::CAP_FFMPEG);
  if (!capture.isOpened()) fail(path.string(), " cannot be opened. It is truncated or damaged. Copy it again.");
  capture.set(cv::CAP_PROP_ORIENTATION_AUTO, 1);
  const double rate = capture.get(cv::CAP_PROP_FPS);
  double time = 0;
  double gap = rate > 0 ? 1 / rate : 0;
  int64_t count = 0;
  for (int failed = 0; failed < kMostFailedReads; ++failed) {
    if (!capture.grab()) continue;
    failed = 0;
    const double stated = capture.get(cv::CAP_PROP_POS_MSEC) / 1000;
    // Older versions state no time for the last few frames.
    if (stated && count) gap = stated - time;
    time = stated || !count ? stated : time + gap;
    if (!take({count, time, grabbed(capture)})) return;
    ++count;
  }
  if (!count || is_cut_video(path)) {
    fail(path.string(), " is truncated or damaged after ", count, " frames. Copy it again.");
  }
}

// A camera or a stream. A thread reads it and keeps only the newest frame, so results never lag.
class LiveVideo {
 public:
  explicit LiveVideo(const std::string& source) : source_(source), label_(live_label(source)) {
    if (!open()) fail(label_, " cannot be opened. Check the connection, the address and any password.");
    if (!camera_number(source) && capture_.get(cv::CAP_PROP_FRAME_COUNT) > 0) {
      fail(label_, " is a file, and not a live stream. Download it, and give its path.");
    }
    reading_ = std::async(std::launch::async, [this] { read(); });
  }
  ~LiveVideo() { is_stopped_ = true; }

  Frame next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return newest_ || is_stopped_; });
    if (!newest_) fail(label_, " did not come back in ", kPatience.count(), " seconds. Check it.");
    return *std::exchange(newest_, std::nullopt);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::seconds kPatience{60};
  static constexpr int kStallMilliseconds = 5000;

  bool open() {
    if (const auto number = camera_number(source_)) return capture_.open(*number);
    return capture_.open(source_, cv::CAP_FFMPEG, {cv::CAP_PROP_OPEN_TIMEOUT_MSEC, kStallMilliseconds,
                                                   cv::CAP_PROP_READ_TIMEOUT_MSEC, kStallMilliseconds});
  }

  void read() {
    const auto start = Clock::now();
    auto last_seen = start;
    for (int64_t count = 0; !is_stopped_ && Clock::now() < last_seen + kPatience;) {
      const cv::Mat pixels = capture_.grab() ? grabbed(capture_) : cv::Mat();
      if (pixels.empty()) {
        std::this_thread::sleep_for(std::chrono::milliseconds(500));
        open();
        continue;
      }
      last_seen = Clock::now();
      const std::lock_guard lock(mutex_);
      newest_ = Frame{count++, std::chrono::duration<double>(last_seen - start).count(), pixels};
      changed_.notify_one();
    }
    const std::lock_guard lock(mutex_);
    is_stopped_ = true;
    changed_.notify_one();
  }

  std::string source_, label_;
  cv::VideoCapture capture_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Frame> newest_;
  std::atomic<bool> is_stopped_{false};
  // As the last member, it waits for the thread before the others go.
  std::future<void> reading_;
};

// Hands `take` the frames of a video file, or the newest of a camera or a stream.
inline void read_frames(const std::string& source, const TakeFrame& take) {
  if (!is_live(source)) return read_video(source, take);
  LiveVideo video(source);
  while (take(video.next())) continue;
}

#else

inline void read_frames(const std::string&, const TakeFrame&) {
  fail("This program was built without video. Install OpenCV's videoio, and build it again.");
}

#endif

}  // namespace yolotiny
