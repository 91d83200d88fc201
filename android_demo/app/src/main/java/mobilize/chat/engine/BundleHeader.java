package mobilize.chat.engine;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import org.json.JSONException;
import org.json.JSONObject;

/** Reads the table of sections at the start of a .litertlm file, which is a FlatBuffer. */
final class BundleHeader {
    static final String MAGIC = "LITERTLM";
    private static final String MANIFEST = "mobilize.manifest";
    private static final int TABLE_START = 32;
    private static final int MAX_HEADER_BYTES = 1 << 20;
    private static final int MAX_MANIFEST_BYTES = 16 << 20;
    private static final int STRING_VALUE = 9;

    private final ByteBuffer table;

    private BundleHeader(ByteBuffer table) {
        this.table = table;
    }

    /** Checks that the file is complete, and returns its manifest, which is empty for another tool's bundle. */
    static JSONObject manifest(File bundle) throws IOException {
        try (RandomAccessFile file = new RandomAccessFile(bundle, "r")) {
            if (file.length() < TABLE_START || !MAGIC.equals(text(read(file, 0, MAGIC.length())))) {
                throw notABundle();
            }
            long end = read(file, TABLE_START - 8, 8).getLong();
            if (end <= TABLE_START || end > Math.min(file.length(), MAX_HEADER_BYTES)) {
                throw damaged("its header is cut short");
            }
            return new BundleHeader(read(file, TABLE_START, (int) end - TABLE_START)).findManifest(file);
        } catch (IndexOutOfBoundsException | JSONException e) {
            throw damaged("its header or manifest can't be read");
        }
    }

    static ChatException notABundle() {
        return new ChatException("This is not a LiteRT-LM bundle. Choose a .litertlm file.");
    }

    private JSONObject findManifest(RandomAccessFile file) throws IOException, JSONException {
        JSONObject manifest = new JSONObject();
        int sections = child(child(follow(0), 1), 0);
        for (int i = 0; i < table.getInt(sections); i++) {
            int section = element(sections, i);
            long begin = number(section, 1);
            long end = number(section, 2);
            if (begin < 0 || end < begin || end > file.length()) {
                throw damaged("it is cut short at " + file.length() + " bytes");
            }
            if (isManifest(section)) {
                if (end - begin > MAX_MANIFEST_BYTES) {
                    throw damaged("its manifest is larger than 16 MiB");
                }
                manifest = Json.parse(text(read(file, begin, (int) (end - begin))));
            }
        }
        return manifest;
    }

    private boolean isManifest(int section) {
        int items = field(section, 0) == 0 ? 0 : child(section, 0);
        for (int i = 0; items != 0 && i < table.getInt(items); i++) {
            int item = element(items, i);
            if (table.get(field(item, 1)) == STRING_VALUE
                    && isString(child(item, 0), "name")
                    && isString(child(child(item, 2), 0), MANIFEST)) {
                return true;
            }
        }
        return false;
    }

    /** Where a field of a table is, or 0 if it has its default value. */
    private int field(int at, int index) {
        int layout = at - table.getInt(at);
        int slot = 4 + 2 * index;
        int offset = slot < (table.getShort(layout) & 0xffff) ? table.getShort(layout + slot) & 0xffff : 0;
        return offset == 0 ? 0 : at + offset;
    }

    private int follow(int at) {
        return at + table.getInt(at);
    }

    private int child(int at, int index) {
        return follow(field(at, index));
    }

    private int element(int vector, int index) {
        return follow(vector + 4 + 4 * index);
    }

    private long number(int at, int index) {
        return field(at, index) == 0 ? 0 : table.getLong(field(at, index));
    }

    private boolean isString(int at, String ascii) {
        return table.getInt(at) == ascii.length()
                && new String(table.array(), at + 4, ascii.length(), UTF_8).equals(ascii);
    }

    private static ByteBuffer read(RandomAccessFile file, long offset, int size) throws IOException {
        byte[] bytes = new byte[size];
        file.seek(offset);
        file.readFully(bytes);
        return ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN);
    }

    private static String text(ByteBuffer bytes) {
        return new String(bytes.array(), UTF_8);
    }

    private static ChatException damaged(String why) {
        return new ChatException("The bundle is damaged: " + why + ". Copy it to this phone again.");
    }
}
