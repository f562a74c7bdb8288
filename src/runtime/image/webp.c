/* WebP, through libwebp: lossy or lossless, still or animated. */
#include <webp/demux.h>

#include "base/account.h"
#include "runtime/image/formats.h"

enum { RIFF_HEADER_BYTES = 8, RGBA = CHANNELS + 1 };

/* The frame may cover only part of the canvas, which starts transparent. */
static gesso_status draw_first_frame(const WebPDemuxer *parts, bitmap *out, gesso_error *err) {
    /* The library keeps a lossless frame, or a lossy one's transparency, in a buffer of its own. */
    if (!account_charge(out->width * out->height * RGBA)) return error_no_memory(err);
    WebPIterator frame;
    if (!WebPDemuxGetFrame(parts, 1, &frame)) return error_damaged(err, "WebP", "it has no frame");
    const size_t stride = out->width * RGBA, start = (size_t)frame.y_offset * stride + (size_t)frame.x_offset * RGBA;
    const bool drawn = WebPDecodeRGBAInto(frame.fragment.bytes, frame.fragment.size, out->rgb + start,
                                          out->height * stride - start, (int)stride);
    WebPDemuxReleaseIterator(&frame);
    if (!drawn) return error_damaged(err, "WebP", "its pixels cannot be decoded");
    bitmap_flatten(out);
    return GESSO_OK;
}

gesso_status read_webp(byte_run file, bitmap *out, byte_run *exif, gesso_error *err) {
    if (!run_holds(file, RIFF_HEADER_BYTES, read_integer(file.data + 4, 4, false))) return error_cut(err, "WebP");
    WebPDemuxer *parts = WebPDemux(&(WebPData){file.data, file.length}); /* it checks that frames fit the canvas */
    if (!parts) return error_damaged(err, "WebP", "its chunks are malformed");
    WebPChunkIterator chunk;
    if (WebPDemuxGetChunk(parts, "EXIF", 1, &chunk)) *exif = (byte_run){chunk.chunk.bytes, chunk.chunk.size};
    WebPDemuxReleaseChunkIterator(&chunk);
    gesso_status status = bitmap_allocate(out, WebPDemuxGetI(parts, WEBP_FF_CANVAS_WIDTH),
                                          WebPDemuxGetI(parts, WEBP_FF_CANVAS_HEIGHT), RGBA, err);
    if (status == GESSO_OK) status = draw_first_frame(parts, out, err);
    WebPDemuxDelete(parts);
    return status;
}
