package mobilize.android.internal.bundle;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;

/**
 * Reads a FlatBuffer with no generated code. A table or a vector is its offset, and a field is its number in the
 * schema. Damage causes an IndexOutOfBoundsException.
 */
final class FlatBuffer {
    private final ByteBuffer bytes;

    FlatBuffer(ByteBuffer bytes) {
        this.bytes = bytes.order(ByteOrder.LITTLE_ENDIAN);
    }

    int root() {
        return follow(0);
    }

    /** A table, a vector or a string, or 0 if the field is absent. */
    int child(int table, int index) {
        return field(table, index) == 0 ? 0 : follow(field(table, index));
    }

    int length(int vector) {
        int length = vector == 0 ? 0 : bytes.getInt(vector);
        if (length < 0 || length > bytes.limit() - vector) {
            throw new IndexOutOfBoundsException();
        }
        return length;
    }

    int tableAt(int vector, int index) {
        return follow(vector + 4 + 4 * index);
    }

    int intAt(int vector, int index) {
        return bytes.getInt(vector + 4 + 4 * index);
    }

    int getByte(int table, int index) {
        return field(table, index) == 0 ? 0 : bytes.get(field(table, index));
    }

    int getInt(int table, int index) {
        return field(table, index) == 0 ? 0 : bytes.getInt(field(table, index));
    }

    long getLong(int table, int index) {
        return field(table, index) == 0 ? 0 : bytes.getLong(field(table, index));
    }

    String getString(int table, int index) {
        int string = child(table, index);
        byte[] text = new byte[length(string)];
        for (int i = 0; i < text.length; i++) {
            text[i] = bytes.get(string + 4 + i);
        }
        return new String(text, UTF_8);
    }

    /** Where a field is, or 0 if it has its default value. */
    private int field(int table, int index) {
        int layout = table - bytes.getInt(table);
        int slot = 4 + 2 * index;
        int offset = slot < (bytes.getShort(layout) & 0xffff) ? bytes.getShort(layout + slot) & 0xffff : 0;
        return offset == 0 ? 0 : table + offset;
    }

    private int follow(int at) {
        return at + bytes.getInt(at);
    }
}
