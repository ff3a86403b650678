"""The application's own tables, with sample rows. Nothing here knows about Counterfoil."""

from datetime import date

from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, mapped_column


class Base(MappedAsDataclass, DeclarativeBase):
    tenant: Mapped[str] = mapped_column(primary_key=True, sort_order=-1)


class Department(Base):
    __tablename__ = "departments"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


class Employee(Base):
    __tablename__ = "employees"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    title: Mapped[str]
    department_id: Mapped[int]
    manager_id: Mapped[int | None]
    role: Mapped[str]
    salary: Mapped[int]
    password_hash: Mapped[bytes]


class RolePermission(Base):
    __tablename__ = "role_permissions"
    role: Mapped[str] = mapped_column(primary_key=True)
    permission: Mapped[str] = mapped_column(primary_key=True)


class Login(Base):
    __tablename__ = "logins"
    token_hash: Mapped[bytes] = mapped_column(primary_key=True, index=True)
    employee_id: Mapped[int]
    expires_at: Mapped[float]


class LeaveAccount(Base):
    __tablename__ = "leave_accounts"
    employee_id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str] = mapped_column(primary_key=True)
    granted_minutes: Mapped[int]
    taken_minutes: Mapped[int]


class Shift(Base):
    __tablename__ = "shifts"
    employee_id: Mapped[int] = mapped_column(primary_key=True)
    day: Mapped[date] = mapped_column(primary_key=True)
    minutes_worked: Mapped[int]


class Article(Base):
    __tablename__ = "articles"
    title: Mapped[str] = mapped_column(primary_key=True)
    text: Mapped[str]


SAMPLE_DAY = date(2030, 3, 4)
SAMPLE_NAMES = {"north": ["Ann", "Bob", "Cy", "Dee", "Eve"], "south": ["Fay", "Gus", "Hal", "Ida", "Jo"]}
SAMPLE_POSTS = [  # title, manager, role: both tenants use the same ids, 1 to 5
    ("Director", None, "staff"),
    ("Team lead", 1, "staff"),
    ("Engineer", 2, "staff"),
    ("Contractor", 2, "contractor"),
    ("Guest", None, "guest"),
]
SAMPLE_ROLES = {
    "staff": ["hr:assistant", "hr:directory", "hr:leave", "hr:attendance", "hr:knowledge"],
    "contractor": ["hr:assistant", "hr:directory", "hr:knowledge"],
}


def sample_rows(password_hash: bytes) -> list[Base]:
    rows: list[Base] = []
    for (tenant, names), days in zip(SAMPLE_NAMES.items(), (25, 30), strict=True):
        rows += [
            Department(tenant, 1, f"Engineering, {tenant}"),
            Article(tenant, "Annual leave", f"Staff at {tenant} get {days} days of holiday a year."),
            Article(tenant, "Expenses", "Hand in receipts within a month."),
        ]
        for role, permissions in SAMPLE_ROLES.items():
            rows += [RolePermission(tenant, role, permission) for permission in permissions]
        for id, (name, (title, manager, role)) in enumerate(zip(names, SAMPLE_POSTS, strict=True), 1):
            rows += [
                Employee(tenant, id, name, title, 1, manager, role, 90_000 - 5_000 * id, password_hash),
                LeaveAccount(tenant, id, "annual", days * 480, id * 480),
                LeaveAccount(tenant, id, "sick", 10 * 480, 0),
                Shift(tenant, id, SAMPLE_DAY, 450 + id),
            ]
    return rows
