// AMX's instructions, as Intel's manual describes them. What would fault on the processor aborts here.
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace {
union Tile {
    float floats[16][16];
    int32_t wholes[16][16];
    uint16_t halves[16][32];
    uint8_t bytes[16][64];
};
thread_local Tile tiles[8];
thread_local bool configured;

Tile& tile(uint8_t number) {
    if (!configured || number > 7) abort();
    return tiles[number];
}

float widen(uint16_t half) {
    uint32_t bits = uint32_t(half) << 16;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}
}  // namespace

#define EACH(name, count) for (int name = 0; name < count; name++)

extern "C" {
void amx_ldtilecfg(const uint8_t* given) {
    uint8_t whole_tiles[64] = {1};
    EACH(number, 8) whole_tiles[16 + 2 * number] = 64, whole_tiles[48 + number] = 16;
    if (memcmp(given, whole_tiles, 64)) abort();
    memset(tiles, 0, sizeof tiles);
    configured = true;
}

void amx_tilerelease() { configured = false; }

void amx_tilezero(uint8_t number) { tile(number) = {}; }

void amx_tileloaddt164(uint8_t number, const char* source, int64_t pitch) {
    EACH(row, 16) memcpy(tile(number).bytes[row], source + row * pitch, 64);
}

void amx_tilestored64(uint8_t number, char* target, int64_t pitch) {
    EACH(row, 16) memcpy(target + row * pitch, tile(number).bytes[row], 64);
}

void amx_tdpbusd(uint8_t sums, uint8_t left, uint8_t right) {
    Tile &c = tile(sums), &a = tile(left), &b = tile(right);
    EACH(row, 16) EACH(word, 16) EACH(column, 16) EACH(byte, 4)
        c.wholes[row][column] += a.bytes[row][4 * word + byte] * int8_t(b.bytes[word][4 * column + byte]);
}

void amx_tdpbf16ps(uint8_t sums, uint8_t left, uint8_t right) {
    Tile &c = tile(sums), &a = tile(left), &b = tile(right);
    EACH(row, 16) {
        float parts[32] = {};
        EACH(word, 16) EACH(place, 32)
            parts[place] += widen(a.halves[row][2 * word + place % 2]) * widen(b.halves[word][place]);
        EACH(column, 16) c.floats[row][column] += parts[2 * column] + parts[2 * column + 1];
    }
}
}
