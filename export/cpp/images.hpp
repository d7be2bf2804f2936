// From an image file to upright BGR pixels of 8 bits, as `yolotiny predict` reads them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string_view>
#include <vector>

#include <opencv2/imgcodecs.hpp>
#include <opencv2/imgproc.hpp>

namespace yolotiny {

using Path = std::filesystem::path;
using Bytes = std::vector<uint8_t>;

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

inline Bytes read_bytes(const Path& path) {
  std::error_code error;
  const auto size = std::filesystem::file_size(path, error);
  Bytes bytes(error ? 0 : size);
  std::ifstream file(path, std::ios::binary);
  if (error || !file.read(reinterpret_cast<char*>(bytes.data()), bytes.size())) {
    fail(path.string(), " is missing, or cannot be read.");
  }
  return bytes;
}

// Says whether the bytes hold a text at a place.
inline bool holds(const Bytes& bytes, size_t at, std::string_view text) {
  const auto is_same = [](char letter, uint8_t byte) { return static_cast<uint8_t>(letter) == byte; };
  return at + text.size() <= bytes.size() && std::equal(text.begin(), text.end(), bytes.begin() + at, is_same);
}

// Reads a number of `count` bytes. Past the end, it is 0.
inline size_t number_at(const Bytes& bytes, size_t at, size_t count, bool low_first = false) {
  size_t number = 0;
  for (size_t place = 0; place < count && at + count <= bytes.size(); ++place) {
    number = number << 8 | bytes[at + (low_first ? count - 1 - place : place)];
  }
  return number;
}

// Returns the place of a JPEG's first marker from `low` to `high`, up to its first scan. 0 if there is none.
inline size_t jpeg_marker(const Bytes& bytes, int low, int high) {
  for (size_t at = 2; holds(bytes, 0, "\xFF\xD8") && at + 9 < bytes.size() && bytes[at] == 0xFF;) {
    const int marker = bytes[at + 1];
    if (marker >= low && marker <= high) return at;
    if (marker == 0xDA) break;
    // A marker may be padded with further bytes of 0xFF.
    at += marker == 0xFF ? 1 : 2 + number_at(bytes, at + 2, 2);
  }
  return 0;
}

// Returns the size at which a JPEG is stored. It is empty for any other file.
inline cv::Size jpeg_size(const Bytes& bytes) {
  const size_t at = jpeg_marker(bytes, 0xC0, 0xC2);
  return at ? cv::Size(number_at(bytes, at + 7, 2), number_at(bytes, at + 5, 2)) : cv::Size();
}

// Says whether a JPEG lacks its end. OpenCV fills that with grey, and says nothing.
inline bool is_cut_jpeg(const Bytes& bytes, int flags, const cv::Mat& pixels) {
  size_t end = jpeg_marker(bytes, 0xDA, 0xDA);
  if (!end) return false;
  while (end + 1 < bytes.size() && (bytes[end] != 0xFF || bytes[end + 1] != 0xD9)) ++end;
  if (end + 1 >= bytes.size()) return true;
  bool has_grey_corner = false;
  for (const int y : {0, pixels.rows - 1}) {
    for (const int x : {0, pixels.cols - 1}) has_grey_corner |= pixels.at<cv::Vec3b>(y, x) == cv::Vec3b::all(128);
  }
  if (!has_grey_corner) return false;
  // Some programs close a cut file. Only then do further bytes before the end marker change its pixels.
  Bytes longer = bytes;
  longer.insert(longer.begin() + end, 64, 'U');
  const cv::Mat again = cv::imdecode(longer, flags);
  return again.size() != pixels.size() || cv::norm(pixels, again, cv::NORM_INF) > 0;
}

// Returns the EXIF orientation of a WebP. Only newer versions of OpenCV would apply it.
inline size_t webp_orientation(const Bytes& bytes) {
  size_t at = 12;
  while (at + 8 < bytes.size() && !holds(bytes, at, "EXIF")) at += 8 + (number_at(bytes, at + 4, 4, true) + 1) / 2 * 2;
  const size_t tiff = at + (holds(bytes, at + 8, "Exif") ? 14 : 8);
  const auto number = [&](size_t start, size_t count) {
    return number_at(bytes, tiff + start, count, holds(bytes, tiff, "II"));
  };
  const size_t first = number(4, 4) + 2;
  for (size_t entry = first; entry < first + 12 * number(first - 2, 2); entry += 12) {
    if (number(entry, 2) == 0x0112) return number(entry + 8, 2);
  }
  return 1;
}

inline cv::Mat upright(cv::Mat pixels, size_t orientation) {
  if (orientation < 2 || orientation > 8) return pixels;
  if (orientation > 4) pixels = pixels.t();
  // OpenCV's code for each mirroring, after any exchange of rows and columns.
  const int mirrors[] = {0, 1, -1, 0};
  if (orientation != 5) cv::flip(pixels, pixels, mirrors[(orientation - 1) % 4]);
  return pixels;
}

inline double largest(const cv::Mat& pixels) { return cv::norm(pixels, cv::NORM_INF); }

// Returns the depth that 16-bit pixels really use. Cameras store 10, 12 or 14 bits in such files.
inline int bits_used(const cv::Mat& pixels) {
  // A median hides hot pixels. At the border it would repeat the last pixel, so there it gets a mirror image.
  cv::Mat calm;
  cv::copyMakeBorder(pixels, calm, 1, 1, 1, 1, cv::BORDER_REFLECT_101);
  cv::medianBlur(calm, calm, 3);
  const double brightest = largest(pixels);
  const double usual = largest(calm(cv::Rect(1, 1, pixels.cols, pixels.rows)));
  const double peak = usual ? usual : brightest;
  int bits = 8;
  while (peak >= 1 << bits) bits += 2;
  // A few values just past a depth are real highlights, where a hot pixel is far brighter than all else.
  const bool has_highlights = brightest >= 1 << bits && brightest < 2 << bits && peak >= 1 << (bits - 1);
  return has_highlights ? bits + 2 : bits;
}

inline cv::Mat to_8_bits(cv::Mat pixels, const Path& path) {
  if (pixels.depth() == CV_32F || pixels.depth() == CV_64F) {
    // Resampling leaves values a little outside their range.
    if (!cv::checkRange(pixels, true, nullptr, -0.1, 1.1)) {
      fail(path.string(), " holds floating-point samples outside 0 to 1. Scale them to that, or to 8 or 16 bits.");
    }
    pixels.convertTo(pixels, CV_8U, 255);
    return pixels;
  }
  pixels.convertTo(pixels, CV_16U);
  const int bits = bits_used(pixels);
  if (bits < 16) std::cerr << path.string() << " is a 16-bit image; it was scaled as " << bits << "-bit data.\n";
  pixels.convertTo(pixels, CV_8U, 255.0 / ((1 << bits) - 1));
  return pixels;
}

inline cv::Mat decode_image(const Bytes& bytes, const Path& path, int flags = cv::IMREAD_COLOR) {
  const bool is_webp = holds(bytes, 8, "WEBP");
  flags |= cv::IMREAD_ANYDEPTH | (is_webp ? cv::IMREAD_IGNORE_ORIENTATION : 0);
  const cv::Mat image = bytes.empty() ? cv::Mat() : cv::imdecode(bytes, flags);
  if (image.empty()) fail(path.string(), " is not an image, or is damaged.");
  if (image.depth() != CV_8U) return to_8_bits(image, path);
  if (is_cut_jpeg(bytes, flags, image)) {
    fail(path.string(), " is truncated or damaged: the JPEG ends before its last pixel. Copy it again.");
  }
  return is_webp ? upright(image, webp_orientation(bytes)) : image;
}

inline cv::Mat read_image(const Path& path) { return decode_image(read_bytes(path), path); }

}  // namespace yolotiny
