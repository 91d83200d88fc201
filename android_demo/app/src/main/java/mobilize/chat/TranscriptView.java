package mobilize.chat;

import android.content.Context;
import android.util.AttributeSet;
import android.widget.LinearLayout;
import android.widget.ScrollView;
import java.util.List;

/** Shows every turn, which the context's cap keeps few. It follows the newest text unless the user scrolls up. */
public final class TranscriptView extends ScrollView {
    private final LinearLayout column;
    private boolean following = true;

    public TranscriptView(Context context, AttributeSet attributes) {
        super(context, attributes);
        column = new LinearLayout(context);
        column.setOrientation(LinearLayout.VERTICAL);
        int margin = Math.round(12 * getResources().getDisplayMetrics().density);
        column.setPadding(margin, 0, margin, margin / 2);
        column.setSaveFromParentEnabled(false); // Turns share their views' ids, and the controller has their text.
        addView(column);
    }

    void show(List<Turn> turns) {
        if (column.getChildCount() > turns.size()) {
            column.removeAllViews();
        }
        for (int i = 0; i < turns.size(); i++) {
            if (i == column.getChildCount()) {
                column.addView(new TurnView(getContext()));
                following = true;
            }
            ((TurnView) column.getChildAt(i)).show(turns.get(i));
        }
    }

    @Override
    protected void onScrollChanged(int x, int y, int oldX, int oldY) {
        super.onScrollChanged(x, y, oldX, oldY);
        following = !canScrollVertically(1);
    }

    @Override
    protected void onLayout(boolean changed, int left, int top, int right, int bottom) {
        boolean follow = following;
        super.onLayout(changed, left, top, right, bottom);
        if (follow) {
            scrollTo(0, column.getHeight());
        }
    }
}
