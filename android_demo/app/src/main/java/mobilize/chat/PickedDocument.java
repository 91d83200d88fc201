package mobilize.chat;

import android.content.ContentResolver;
import android.database.Cursor;
import android.net.Uri;
import android.provider.OpenableColumns;
import java.io.IOException;
import java.io.InputStream;

/** A document from the file picker. Another app serves it, and may fail in any way. */
final class PickedDocument {
    private final ContentResolver resolver;
    private final Uri uri;

    PickedDocument(ContentResolver resolver, Uri uri) {
        this.resolver = resolver;
        this.uri = uri;
    }

    String name() throws IOException {
        String name = column(OpenableColumns.DISPLAY_NAME);
        return name == null ? String.valueOf(uri.getLastPathSegment()) : name;
    }

    /** In bytes, or 0 if unknown. */
    long size() throws IOException {
        String size = column(OpenableColumns.SIZE);
        return size != null && size.matches("[0-9]{1,18}") ? Long.parseLong(size) : 0;
    }

    InputStream open() throws IOException {
        try {
            InputStream stream = resolver.openInputStream(uri);
            if (stream == null) {
                throw new IOException("The app that holds the file has stopped.");
            }
            return stream;
        } catch (RuntimeException e) {
            throw new IOException(e.getMessage(), e);
        }
    }

    private String column(String name) throws IOException {
        try (Cursor cursor = resolver.query(uri, new String[] {name}, null, null, null)) {
            int index = cursor != null && cursor.moveToFirst() ? cursor.getColumnIndex(name) : -1;
            return index < 0 ? null : cursor.getString(index);
        } catch (RuntimeException e) {
            throw new IOException(e.getMessage(), e);
        }
    }
}
